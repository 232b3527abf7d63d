# A vision transformer with a new head.
_target_: torchlopt.experiments.real.image_model
data:
  _target_: torchlopt.tasks.load_mnist_5k
model: facebook/dinov2-small
size: 56
batch_size: 32
benchmark:
  role: held_out
  steps: 40
  shuffle: true
  valid_batches: 16
  valid_points: 2
  adam_lr: 3.0e-5
  warmup_steps: 2
