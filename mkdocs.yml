site_name: torchlopt
site_description: K-FAC, learned optimizers and their meta-training for PyTorch
# The built pages then open from disk as well as from a server.
use_directory_urls: false
exclude_docs: |
  site/hooks.py
  __pycache__/
hooks: [docs/site/hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, torchlopt]
extra_css: [site/style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # Web fonts would need the network.
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: math
          class: arithmatex
          format: !!python/object/apply:pymdownx.arithmatex.arithmatex_fenced_format {kwds: {which: generic}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: public
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: README.md
  - Tutorial: tutorial.md
  - Helm:
      - Using Helm: helm.md
      - How Helm works: how-helm-works.md
      - Averaging the weights: averaging.md
      - Model card: helm-card.md
      - Recipes: recipes.md
  - Other optimizers:
      - K-FAC: kfac.md
      - Curvature: curvature.md
      - Optimizer classes and transforms: optimizers.md
      - Gradient accumulation: accumulation.md
      - Learned rules: rules.md
      - Weight files: weights.md
  - Trainers and devices:
      - Compatibility: hosts.md
      - Hugging Face's Trainer: hosts/transformers.md
      - TRL: hosts/trl.md
      - sentence-transformers: hosts/sentence-transformers.md
      - Lightning: hosts/lightning.md
      - Accelerate: hosts/accelerate.md
      - diffusers: hosts/diffusers.md
      - stable-baselines3: hosts/stable-baselines3.md
      - skorch: hosts/skorch.md
      - kohya and torchtune: hosts/class-paths.md
      - Distributed training: hosts/distributed.md
      - Helm under FSDP2 and tensor parallelism: hosts/fsdp2.md
      - GPUs: gpu.md
  - Meta-training:
      - Tasks and estimators: meta-training.md
      - Write your own rule: own-rule.md
      - Coming from JAX: from-jax.md
  - Command line:
      - Commands: commands.md
      - Your own model and data: own-data.md
      - Sweeps and reports: sweeps.md
  - Benchmarks:
      - Benchmark tasks: tasks.md
      - Optimizers compared: results.md
      - Performance: performance.md
  - API reference:
      - Overview: api/README.md
      - torchlopt: api/torchlopt.md
      - torchlopt.learned: api/learned.md
      - torchlopt.kfac: api/kfac.md
      - torchlopt.accumulate: api/accumulate.md
      - torchlopt.meta: api/meta.md
      - torchlopt.tasks: api/tasks.md
      - torchlopt.hosts: api/hosts.md
  - Project:
      - Contributing: CONTRIBUTING.md
      - Architecture: architecture.md
      - Changelog: CHANGELOG.md
