# All of a pretrained decoder, in three passes.
_target_: torchlopt.experiments.real.decoder
data:
  _target_: torchlopt.experiments.real.wordnet
  folder: null
  links: false
model: EleutherAI/pythia-14m
context: 64
batch_size: 4
documents: 2000
rows: 480
trim_vocabulary: true
benchmark:
  tier: real
  role: validation
  steps: 360
  shuffle: true
  metrics: [accuracy]
  valid_batches: 32
  valid_points: 6
  adam_lr: 5.0e-5
  weight_decay: 3.0
  decay_vectors: false
  schedule: linear
  warmup_steps: 18
  clip: 1.0
