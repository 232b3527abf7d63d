# In short runs a constant rate can beat a cosine decay.
defaults:
  - muon
  - _self_

schedule: constant
