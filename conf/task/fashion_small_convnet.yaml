_target_: torchlopt.tasks.image_convnet
data:
  _target_: torchlopt.tasks.load_fashion_mnist
  # null looks in Debian's folder, then in the cache.
  folder: null
  download: false
channels: [8, 16]
batch_size: 32
benchmark: {role: training, steps: 700, target: 0.411}
