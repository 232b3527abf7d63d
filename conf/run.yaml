# What every command shares.
defaults:
  - override /hydra/job_logging: disabled
  - override /hydra/hydra_logging: none
  - _self_

seed: 0
# auto (CUDA where present), cpu, cuda, cuda:1, ...
device: auto
# PyTorch's threads; null leaves them as they are.
threads: null
progress: true
# With microseconds, so that runs that start together get a folder each.
out: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}

hydra:
  run:
    dir: ${out}
  sweep:
    dir: ${out}
  # The command writes config.yaml itself, once the config has been accepted.
  output_subdir: null
  help:
    template: |-
      ${hydra.help.header}
      Choose an option of a group with group=option:

      $APP_CONFIG_GROUPS
      Change a key with key=value. As chosen so far, they are:

      $CONFIG
      Sweep with -m and commas, as in -m seed=0,1,2. Hydra's own flags: --hydra-help.
