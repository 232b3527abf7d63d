# Needs the extra 'baselines'.
_target_: pytorch_optimizer.ScheduleFreeAdamW
lr: 0.01
betas: [0.9, 0.999]
weight_decay: 0.01
warmup_steps: 25
schedule: constant
