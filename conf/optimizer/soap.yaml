# Needs the extra 'baselines'.
_target_: pytorch_optimizer.SOAP
lr: ${oc.select:task.benchmark.adam_lr,0.01}
betas: [0.95, 0.95]
weight_decay: 0.01
precondition_frequency: 10
# A longer side of a matrix is not rotated.
max_precondition_dim: ${oc.select:task.benchmark.soap_side,10000}
schedule: cosine
