# torch.optim.Muon on the hidden matrices, and AdamW on the rest.
_target_: torchlopt.experiments.muon.Muon
lr: ${oc.select:task.benchmark.adam_lr,0.01}
# For the embeddings and the head. A sweep tunes it after lr.
embedding_lr_factor: 1.0
momentum: 0.95
weight_decay: 0.01
schedule: cosine
