# Helm, which learns of the end at 80% of the run.
defaults:
  - helm
  - _self_

_target_: benchmarks.helm_variants.ToldLate
