# All of a pretrained encoder-decoder: which word does this gloss explain?
_target_: torchlopt.experiments.real.encoder_decoder
data:
  _target_: torchlopt.experiments.real.wordnet
  folder: null
model: google-t5/t5-small
context: 24
answer: 8
batch_size: 16
benchmark:
  tier: real
  role: held_out
  steps: 20
  shuffle: true
  valid_batches: 10
  valid_points: 2
  adam_lr: 1.0e-3
  warmup_steps: 1
  soap_side: 1024
  helm_lr: 0.3
