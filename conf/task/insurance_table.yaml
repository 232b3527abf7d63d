# An MLP on a noisy table, in 40 passes.
_target_: torchlopt.tasks.table_mlp
data:
  _target_: torchlopt.experiments.real.health_insurance
hidden_sizes: [96, 96]
dropout: 0.0
batch_size: 256
benchmark:
  tier: real
  role: held_out
  steps: 2784
  shuffle: true
  metrics: [accuracy]
  valid_batches: 18
  valid_points: 20
  adam_lr: 0.004
  weight_decay: 1.0
  decay_vectors: false
  schedule: linear
  warmup_steps: 140
