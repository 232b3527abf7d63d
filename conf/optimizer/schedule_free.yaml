# Needs the extra 'baselines'.
_target_: pytorch_optimizer.ScheduleFreeAdamW
lr: ${oc.select:task.benchmark.adam_lr,0.01}
betas:
  - ${oc.select:task.benchmark.beta1,0.9}
  - ${oc.select:task.benchmark.beta2,0.999}
weight_decay: ${oc.select:task.benchmark.weight_decay,0.01}
# false spares biases and gains.
decay_vectors: ${oc.select:task.benchmark.decay_vectors,true}
warmup_steps: ${oc.select:task.benchmark.warmup_steps,25}
schedule: constant
tune: [lr, weight_decay]
