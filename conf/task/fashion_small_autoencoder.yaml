_target_: torchlopt.tasks.image_autoencoder
data:
  _target_: torchlopt.tasks.load_fashion_mnist
  # null looks in Debian's folder, then in the cache.
  folder: null
  download: false
hidden_sizes: [64, 32, 16]
batch_size: 256
benchmark: {role: validation, steps: 1000, target: 251.0}
