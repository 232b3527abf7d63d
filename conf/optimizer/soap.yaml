# Needs the extra 'baselines'.
_target_: pytorch_optimizer.SOAP
lr: 0.01
betas: [0.95, 0.95]
weight_decay: 0.01
precondition_frequency: 10
schedule: cosine
