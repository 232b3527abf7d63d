# Adapters on a pretrained encoder, with a new head, in three passes: which of 45 categories is this gloss from?
_target_: torchlopt.experiments.real.encoder
data:
  _target_: torchlopt.experiments.real.wordnet
  folder: null
  links: false
model: sentence-transformers/all-MiniLM-L6-v2
lora_rank: 8
context: 12
batch_size: 16
documents: 2304
rows: 1920
benchmark:
  tier: real
  role: validation
  steps: 360
  shuffle: true
  metrics: [accuracy]
  valid_batches: 24
  valid_points: 6
  adam_lr: 0.004
  weight_decay: 0.3
  decay_vectors: false
  schedule: linear
  warmup_steps: 18
  clip: 1.0
