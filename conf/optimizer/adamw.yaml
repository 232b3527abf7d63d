_target_: torch.optim.AdamW
lr: ${oc.select:task.benchmark.adam_lr,0.01}
betas:
  - ${oc.select:task.benchmark.beta1,0.9}
  - ${oc.select:task.benchmark.beta2,0.999}
eps: 1.0e-8
weight_decay: ${oc.select:task.benchmark.weight_decay,0.01}
# false spares biases and gains.
decay_vectors: ${oc.select:task.benchmark.decay_vectors,true}
fused: true
schedule: ${oc.select:task.benchmark.schedule,cosine}
tune: [lr, weight_decay, schedule]
