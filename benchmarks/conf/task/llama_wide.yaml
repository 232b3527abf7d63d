# llama_one_pass, three times as wide, on larger batches.
defaults:
  - llama_one_pass
  - _self_

width: 384
batch_size: 16
documents: 40000
benchmark:
  steps: 1000
  warmup_steps: 50
  valid_batches: 24
  valid_points: 20
  adam_lr: 0.001
  muon_lr: 0.002
