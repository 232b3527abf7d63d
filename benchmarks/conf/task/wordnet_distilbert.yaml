# An encoder with a new head: which of WordNet's categories is this gloss from?
_target_: torchlopt.experiments.real.encoder
data:
  _target_: torchlopt.experiments.real.wordnet
model: distilbert/distilbert-base-uncased
context: 24
batch_size: 16
benchmark:
  role: held_out
  steps: 40
  shuffle: true
  valid_batches: 16
  valid_points: 2
  adam_lr: 1.0e-4
  warmup_steps: 2
