_target_: torchlopt.tasks.image_autoencoder
data:
  _target_: torchlopt.tasks.load_fashion_mnist
  # null looks in Debian's folder, then in the cache.
  folder: null
  download: false
hidden_sizes: [1000, 500, 250, 30]
batch_size: 512
