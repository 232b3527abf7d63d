_target_: torchlopt.tasks.image_autoencoder
data:
  _target_: torchlopt.tasks.load_mnist_5k
hidden_sizes: [96, 8]
batch_size: 256
benchmark: {role: validation, preset: held_out, steps: 1000, target: 112.0}
