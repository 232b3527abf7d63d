# Needs the extra 'baselines'.
_target_: pytorch_optimizer.ScheduleFreeAdamW
lr: ${oc.select:task.benchmark.adam_lr,0.01}
betas: [0.9, 0.999]
weight_decay: 0.01
warmup_steps: ${oc.select:task.benchmark.warmup_steps,25}
schedule: constant
