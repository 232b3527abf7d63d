# Helm, stopped with no warning.
defaults:
  - helm
  - _self_

num_steps: null
