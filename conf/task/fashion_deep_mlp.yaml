_target_: torchlopt.tasks.image_mlp
data:
  _target_: torchlopt.tasks.load_fashion_mnist
  # null looks in Debian's folder, then in the cache.
  folder: null
  download: false
hidden_sizes: [64, 64, 64, 64, 64, 64]
batch_size: 256
benchmark: {role: validation, steps: 2000, target: 0.301}
