# A physics-informed network for Burgers' equation.
_target_: torchlopt.experiments.real.burgers
hidden_sizes: [32, 32, 32]
viscosity: 0.03
batch_size: 128
benchmark:
  tier: real
  role: validation
  steps: 4000
  shuffle: true
  metrics: [solution_error]
  valid_batches: 1
  valid_points: 20
  adam_lr: 0.02
  weight_decay: 0.01
  decay_vectors: false
  schedule: linear
  warmup_steps: 200
  beta2: 0.99
