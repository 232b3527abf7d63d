_target_: torchlopt.tasks.image_transformer
data:
  _target_: torchlopt.tasks.load_mnist_5k
patch: 7
width: 32
layers: 2
heads: 2
batch_size: 32
benchmark: {role: validation, preset: held_out, steps: 900, target: 0.289}
