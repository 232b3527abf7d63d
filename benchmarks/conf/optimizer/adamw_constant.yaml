# AdamW for a run of unknown length.
defaults:
  - adamw
  - _self_

schedule: constant
