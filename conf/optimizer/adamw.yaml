_target_: torch.optim.AdamW
lr: ${oc.select:task.benchmark.adam_lr,0.01}
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.01
fused: true
schedule: cosine
