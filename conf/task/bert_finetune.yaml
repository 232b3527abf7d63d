# All of a small pretrained BERT, with a new head, in four passes: which of 12 files is this saying from?
_target_: torchlopt.experiments.real.encoder
data:
  _target_: torchlopt.experiments.real.fortunes
  folder: null
model: google/bert_uncased_L-2_H-128_A-2
context: 24
batch_size: 32
documents: 4864
rows: 3840
benchmark:
  tier: real
  role: held_out
  steps: 480
  shuffle: true
  metrics: [accuracy]
  valid_batches: 32
  valid_points: 8
  adam_lr: 4.0e-4
  weight_decay: 1.0
  decay_vectors: false
  schedule: linear
  warmup_steps: 24
  clip: 1.0
