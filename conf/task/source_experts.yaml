# A small mixture of experts.
_target_: torchlopt.experiments.real.language_model
data:
  _target_: torchlopt.experiments.real.python_source
architecture: mixtral
width: 128
layers: 2
vocabulary: 2048
context: 64
batch_size: 16
benchmark:
  tier: real
  role: validation
  steps: 300
  shuffle: true
  valid_batches: 16
  valid_points: 5
  adam_lr: 3.0e-3
  warmup_steps: 15
  soap_side: 1024
