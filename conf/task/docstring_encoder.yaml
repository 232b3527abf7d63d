# All of a pretrained encoder, with a new head: which package is this docstring from?
_target_: torchlopt.experiments.real.encoder
data:
  _target_: torchlopt.experiments.real.python_docstrings
model: sentence-transformers/all-MiniLM-L6-v2
context: 32
batch_size: 16
benchmark:
  tier: real
  role: validation
  steps: 60
  shuffle: true
  valid_batches: 16
  valid_points: 4
  adam_lr: 3.0e-4
  warmup_steps: 3
  soap_side: 1024
  helm_lr: 0.3
