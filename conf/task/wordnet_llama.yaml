# A Llama, in less than one pass over its data.
_target_: torchlopt.experiments.real.language_model
data:
  _target_: torchlopt.experiments.real.wordnet
  folder: null
architecture: llama
width: 384
layers: 2
vocabulary: 4096
context: 64
batch_size: 16
benchmark:
  tier: real
  role: held_out
  steps: 128
  shuffle: true
  valid_batches: 8
  valid_points: 4
  adam_lr: 1.0e-3
  warmup_steps: 7
  soap_side: 1024
