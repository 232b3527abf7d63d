# A GAN of two MLPs.
_target_: torchlopt.experiments.real.image_gan
data:
  _target_: torchlopt.tasks.shrunk
  data:
    _target_: torchlopt.tasks.load_fashion_mnist
    folder: null
    download: false
  factor: 2
hidden_sizes: [96, 96]
latent: 32
batch_size: 64
benchmark:
  tier: real
  role: validation
  steps: 5000
  shuffle: true
  metrics: [sample_distance]
  valid_batches: 1
  valid_points: 20
  adam_lr: 0.004
  weight_decay: 0.1
  decay_vectors: false
  schedule: linear
  warmup_steps: 250
  beta1: 0.5
