# Needs the extra 'baselines'.
_target_: pytorch_optimizer.SOAP
lr: ${oc.select:task.benchmark.adam_lr,0.01}
betas: [0.95, 0.95]
weight_decay: ${oc.select:task.benchmark.weight_decay,0.01}
# false spares biases and gains.
decay_vectors: ${oc.select:task.benchmark.decay_vectors,true}
precondition_frequency: 10
# A longer side of a matrix is not rotated.
max_precondition_dim: ${oc.select:task.benchmark.soap_side,10000}
schedule: ${oc.select:task.benchmark.schedule,cosine}
tune: [lr, weight_decay, schedule]
