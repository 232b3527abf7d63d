# A Llama, in one pass over its text.
_target_: torchlopt.experiments.real.language_model
data:
  _target_: torchlopt.experiments.real.wordnet
  folder: null
  links: false
architecture: llama
width: 128
layers: 2
vocabulary: 1024
context: 64
batch_size: 8
documents: 31500
benchmark:
  tier: real
  role: validation
  steps: 1600
  shuffle: true
  metrics: [accuracy]
  valid_batches: 48
  valid_points: 10
  adam_lr: 0.002
  weight_decay: 0.1
  decay_vectors: false
  schedule: linear
  warmup_steps: 80
  muon_lr: 0.004
  beta2: 0.99
  clip: 1.0
