# The run that makes Helm's weights: torchlopt meta-train --config-name helm_v2 out=outputs/helm_v2
defaults:
  - meta_train
  - override rule: helm2
  - override estimator: final_loss_es
  - override tasks: helm2
  - override outer_optimizer: adamw_cosine
  - _self_

steps: 540
lr: 0.01
device: cpu
threads: 1
estimator:
  std: 0.06
episodes:
  num_tasks: 4
  meta_loss_split: outer_valid
  step_factor_range: [0.2, 5.0]
  compile: true
average_over: 100
log_every: 5
checkpoint_every: 5
