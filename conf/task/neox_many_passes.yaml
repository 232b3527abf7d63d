# A GPT-NeoX, in about 13 passes over little text.
_target_: torchlopt.experiments.real.language_model
data:
  _target_: torchlopt.experiments.real.fortunes
  folder: null
architecture: gpt_neox
width: 64
layers: 2
vocabulary: 512
context: 64
batch_size: 8
documents: 1000
benchmark:
  tier: real
  role: held_out
  steps: 2000
  shuffle: true
  metrics: [accuracy]
  valid_batches: 32
  valid_points: 10
  adam_lr: 0.008
  weight_decay: 0.3
  decay_vectors: false
  schedule: linear
  warmup_steps: 100
  beta2: 0.99
  clip: 1.0
