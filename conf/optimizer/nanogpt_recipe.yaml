# As published for task=nanogpt.
_target_: torch.optim.AdamW
lr: 1.0e-3
betas: [0.9, 0.99]
weight_decay: 0.1
decay_vectors: false
fused: true
schedule: cosine_to_tenth
tune: false
