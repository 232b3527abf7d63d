# helm-v1 as it ships, with nothing tuned.
defaults:
  - learned
  - _self_

tune: false
