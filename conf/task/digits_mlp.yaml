_target_: torchlopt.tasks.image_mlp
data:
  _target_: torchlopt.tasks.load_digits
hidden_sizes: [32]
batch_size: 64
benchmark: {role: training, steps: 9500, target: 0.000107}
