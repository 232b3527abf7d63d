# One estimator for each task under train. Those under held_out only choose the best weights.
defaults:
  - /task@train.mlp: fashion_mlp
  - /task@held_out.mlp: fashion_mlp
  - _self_

held_out:
  mlp:
    data: ${...train.mlp.data}
    hidden_sizes: [64]
