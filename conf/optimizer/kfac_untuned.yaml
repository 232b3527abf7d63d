# K-FAC with its defaults, and its own schedule: a sweep tunes nothing.
defaults:
  - kfac
  - _self_

lr: 0.1
num_steps: ${steps}
schedule: constant
tune: false
