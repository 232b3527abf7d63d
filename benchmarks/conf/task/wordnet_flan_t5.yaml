# An encoder-decoder with large entries, on the task of wordnet_t5.
_target_: torchlopt.experiments.real.encoder_decoder
data:
  _target_: torchlopt.experiments.real.wordnet
model: google/flan-t5-small
context: 24
answer: 8
batch_size: 16
benchmark:
  role: held_out
  steps: 30
  shuffle: true
  valid_batches: 10
  valid_points: 2
  adam_lr: 1.0e-3
  warmup_steps: 2
