# torch.optim.Muon on the hidden matrices, and AdamW on the rest.
_target_: torchlopt.experiments.muon.Muon
lr: ${oc.select:task.benchmark.muon_lr,${oc.select:task.benchmark.adam_lr,0.01}}
# For embeddings, the first convolution and heads.
embedding_lr_factor: 1.0
momentum: ${oc.select:task.benchmark.beta1,0.95}
betas:
  - ${oc.select:task.benchmark.beta1,0.9}
  - ${oc.select:task.benchmark.beta2,0.999}
weight_decay: ${oc.select:task.benchmark.weight_decay,0.01}
# false spares biases and gains.
decay_vectors: ${oc.select:task.benchmark.decay_vectors,true}
schedule: ${oc.select:task.benchmark.schedule,cosine}
tune: [lr, weight_decay, embedding_lr_factor, schedule]
