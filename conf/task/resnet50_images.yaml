# The same on your pictures, in a folder for each class.
_target_: torchlopt.experiments.real.image_model
data:
  _target_: torchlopt.experiments.real.image_folder
  folder: ???
  size: ${..size}
model: resnet50
size: 224
batch_size: 128
benchmark:
  tier: gpu
  steps: 2000
  shuffle: true
  autocast: bfloat16
  adam_lr: 1.0e-3
  warmup_steps: 100
