# The first three stages of a pretrained ResNet-18, with a new head, in five passes.
_target_: torchlopt.experiments.real.image_model
data:
  _target_: torchlopt.tasks.variants.few_images
  data:
    _target_: torchlopt.tasks.load_fashion_mnist
    folder: null
    download: false
  rows: 2048
model: microsoft/resnet-18
stages: 3
size: 28
batch_size: 32
benchmark:
  tier: real
  role: validation
  steps: 320
  shuffle: true
  metrics: [accuracy]
  valid_batches: 32
  valid_points: 5
  adam_lr: 0.001
  weight_decay: 1.0
  decay_vectors: false
  schedule: linear
  warmup_steps: 16
