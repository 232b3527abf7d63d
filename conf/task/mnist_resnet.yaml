_target_: torchlopt.tasks.image_resnet
data:
  _target_: torchlopt.tasks.load_mnist_5k
width: 16
blocks: 2
batch_size: 32
benchmark: {role: validation, preset: held_out, steps: 1100, target: 0.162}
