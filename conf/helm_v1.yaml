# The run that made the shipped weights: torchlopt meta-train --config-name helm_v1 out=outputs/helm
defaults:
  - meta_train
  - override rule: helm
  - override estimator: full_es
  - override tasks: helm
  - _self_

steps: 280
lr: 0.008
device: cpu
threads: 1
estimator:
  std: 0.08
  loss_type: last_recompute
  recompute_samples: 16
  # Only which partner of a pair ended lower counts, so that tasks weigh the same whatever their losses' scale.
  sign_delta_loss_scalar: 0.01
episodes:
  min_length: 50
  max_length: 2000
  num_tasks: 4
log_every: 5
checkpoint_every: 5
