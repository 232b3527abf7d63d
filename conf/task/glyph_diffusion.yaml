# A diffusion model of letters.
_target_: torchlopt.experiments.real.diffusion_model
data:
  _target_: torchlopt.experiments.real.glyphs
  size: 12
width: 160
blocks: 2
batch_size: 128
benchmark:
  tier: real
  role: held_out
  steps: 4000
  shuffle: true
  metrics: [sample_distance]
  valid_batches: 1
  valid_points: 10
  adam_lr: 0.008
  weight_decay: 0.1
  decay_vectors: false
  schedule: linear
  warmup_steps: 200
  beta2: 0.99
