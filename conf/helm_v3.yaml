# Goes on from helm-v2, on the runs where it fails too: torchlopt meta-train --config-name helm_v3 out=outputs/helm_v3
# The second stage adds tasks=helm3_deep steps=100 lr=0.005 average_over=30 init_theta_from_path=first.safetensors.
# It resumes from benchmarks/results/helm/checkpoint.safetensors, if that is copied to the out= folder.
defaults:
  - meta_train
  - override rule: helm2
  - override estimator: relative_loss_es
  - override tasks: helm3
  - override outer_optimizer: adamw_cosine
  - _self_

init_theta_from_path: helm-v2
steps: 1000
lr: 0.006
device: cpu
threads: 1
episodes:
  num_tasks: 4
  meta_loss_split: outer_valid
  step_factor_range: [0.2, 5.0]
  tell_epochs: true
average_over: 200
log_every: 5
checkpoint_every: 2
