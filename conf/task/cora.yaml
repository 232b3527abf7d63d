# Kipf and Welling's graph network.
_target_: torchlopt.experiments.real.graph_network
data:
  _target_: torchlopt.experiments.real.cora
  path: data/cora.npz
width: 16
dropout: 0.5
batch_size: 140
benchmark:
  tier: real
  role: validation
  steps: 200
  shuffle: true
  metrics: [test_accuracy]
  valid_batches: 1
  valid_points: 20
  adam_lr: 0.08
  muon_lr: 0.16
  weight_decay: 0.3
  decay_vectors: false
  schedule: linear
  warmup_steps: 10
