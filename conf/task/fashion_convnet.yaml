_target_: torchlopt.tasks.image_convnet
data:
  _target_: torchlopt.tasks.load_fashion_mnist
  # null looks in Debian's folder, then in the cache.
  folder: null
  download: false
channels: [16, 32, 64]
batch_size: 128
