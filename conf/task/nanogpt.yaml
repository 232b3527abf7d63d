# nanoGPT's recipe for a CPU, on Tiny Shakespeare or on your own text.
_target_: torchlopt.experiments.real.character_gpt
data:
  _target_: torchlopt.tasks.load_text
  path: data/tinyshakespeare.txt
  encoding: null
context: 64
width: 128
layers: 4
heads: 4
batch_size: 12
benchmark:
  tier: real
  role: validation
  steps: 2000
  shuffle: true
  metrics: [accuracy]
  valid_batches: 48
  valid_points: 10
  adam_lr: 0.004
  weight_decay: 0.1
  decay_vectors: false
  schedule: linear
  warmup_steps: 100
  muon_lr: 0.006
  beta2: 0.99
  clip: 1.0
