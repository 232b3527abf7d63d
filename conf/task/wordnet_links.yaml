# Lookup tables predict WordNet's links.
_target_: torchlopt.experiments.real.knowledge_graph
data:
  _target_: torchlopt.experiments.real.wordnet
  folder: null
width: 16
least_links: 4
batch_size: 1024
benchmark:
  tier: real
  role: held_out
  steps: 3000
  shuffle: true
  valid_batches: 4
  valid_points: 5
  adam_lr: 0.01
  warmup_steps: 150
  soap_side: 1024
  helm_lr: 3.0
