_target_: torchlopt.tasks.image_mlp
data:
  _target_: torchlopt.tasks.load_fashion_mnist
  # null looks in Debian's folder, then in the cache.
  folder: null
  download: false
hidden_sizes: [128]
batch_size: 128
benchmark: {role: training, steps: 3100, target: 0.268}
