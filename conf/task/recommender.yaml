# Matrix factorization of real ratings, in 20 passes.
_target_: torchlopt.experiments.real.matrix_factorization
data:
  _target_: torchlopt.experiments.real.lecture_ratings
width: 16
batch_size: 512
benchmark:
  tier: real
  role: validation
  steps: 2295
  shuffle: true
  metrics: [rmse]
  valid_batches: 32
  valid_points: 20
  adam_lr: 0.01
  weight_decay: 1.0
  decay_vectors: false
  schedule: linear
  warmup_steps: 115
