# A policy gradient with a critic.
_target_: torchlopt.experiments.real.pendulum
hidden_sizes: [64, 64]
horizon: 16
batch_size: 64
benchmark:
  tier: real
  role: held_out
  steps: 1500
  shuffle: true
  metrics: [return]
  valid_batches: 1
  valid_points: 20
  adam_lr: 0.004
  weight_decay: 0.01
  decay_vectors: false
  schedule: linear
  warmup_steps: 75
  beta2: 0.99
