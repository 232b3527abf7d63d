# K-FAC with its defaults: a sweep tunes nothing.
defaults:
  - kfac
  - _self_

tune: false
