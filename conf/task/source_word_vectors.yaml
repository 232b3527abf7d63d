# Two lookup tables.
_target_: torchlopt.experiments.real.word_vectors
data:
  _target_: torchlopt.experiments.real.python_source
width: 32
vocabulary: 16384
batch_size: 1024
benchmark:
  tier: real
  role: validation
  steps: 3000
  shuffle: true
  valid_batches: 4
  valid_points: 5
  adam_lr: 0.03
  warmup_steps: 150
  soap_side: 1024
  helm_lr: 3.0
