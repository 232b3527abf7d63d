# ResNet-50 from random weights, or task.model=vit_base. For a GPU.
_target_: torchlopt.experiments.real.image_model
data:
  _target_: torchlopt.tasks.load_fashion_mnist
  folder: null
  download: false
model: resnet50
size: 224
batch_size: 128
benchmark:
  tier: gpu
  steps: 1000
  shuffle: true
  autocast: bfloat16
  adam_lr: 1.0e-3
  warmup_steps: 50
