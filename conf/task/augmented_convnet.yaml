# A ConvNet with BatchNorm, behind flips and shifts, in 20 passes.
_target_: torchlopt.experiments.real.augmented_convnet
data:
  _target_: torchlopt.tasks.shrunk
  data:
    _target_: torchlopt.tasks.variants.few_images
    data:
      _target_: torchlopt.tasks.load_fashion_mnist
      folder: null
      download: false
    rows: 9600
  factor: 2
channels: [16, 32, 64]
batch_size: 64
benchmark:
  tier: real
  role: validation
  steps: 3000
  shuffle: true
  metrics: [accuracy]
  valid_batches: 64
  valid_points: 10
  adam_lr: 0.01
  weight_decay: 0.1
  decay_vectors: false
  schedule: linear
  warmup_steps: 150
