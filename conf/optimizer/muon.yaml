# torch.optim.Muon on the hidden matrices, and AdamW on the rest.
_target_: torchlopt.experiments.muon.Muon
lr: 0.01
momentum: 0.95
weight_decay: 0.01
schedule: cosine
