# A long run.
_target_: torchlopt.tasks.image_mlp
data:
  _target_: torchlopt.tasks.load_fashion_mnist
  folder: null
  download: false
hidden_sizes: [64, 64]
batch_size: 64
benchmark:
  tier: real
  role: validation
  steps: 20000
  shuffle: true
  valid_batches: 80
  valid_points: 10
  adam_lr: 3.0e-3
  warmup_steps: 1000
  soap_side: 1024
