# Helm that is never told of the end. What is validated is its average of the weights.
defaults:
  - helm
  - _self_

num_steps: null
average: true
