# The run that made the shipped weights: torchlopt meta-train --config-name helm_v1 out=outputs/helm
defaults:
  - meta_train
  - override rule: helm
  - override estimator: final_loss_es
  - override tasks: helm
  - _self_

steps: 220
lr: 0.01
device: cpu
threads: 1
episodes:
  min_length: 50
  max_length: 2000
  num_tasks: 4
  compile: true
log_every: 5
checkpoint_every: 5
