# Two towers match words with their glosses.
_target_: torchlopt.experiments.real.two_towers
data:
  _target_: torchlopt.experiments.real.wordnet
  folder: null
width: 96
vocabulary: 2048
batch_size: 128
benchmark:
  tier: real
  role: held_out
  steps: 600
  shuffle: true
  valid_batches: 16
  valid_points: 5
  adam_lr: 3.0e-3
  warmup_steps: 30
  soap_side: 1024
