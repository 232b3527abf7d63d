# All of a pretrained ResNet-50, with a new head.
_target_: torchlopt.experiments.real.image_model
data:
  _target_: torchlopt.tasks.load_fashion_mnist
  folder: null
  download: false
model: microsoft/resnet-50
size: 64
batch_size: 32
benchmark:
  tier: real
  role: validation
  steps: 32
  shuffle: true
  valid_batches: 8
  valid_points: 4
  adam_lr: 1.0e-3
  warmup_steps: 2
  soap_side: 1024
  helm_lr: 0.3
