_target_: torchlopt.tasks.image_convnet
data:
  _target_: torchlopt.tasks.load_digits
channels: [16, 32]
batch_size: 32
benchmark: {role: validation, steps: 2300, target: 0.000223}
