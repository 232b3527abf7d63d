# Helm's hand-made rule, where meta-training began.
defaults:
  - helm
  - _self_

_target_: benchmarks.helm_variants.Untrained
