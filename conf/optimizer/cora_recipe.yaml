# As published for task=cora.
_target_: torchlopt.experiments.real.first_layer_adam
lr: 0.01
weight_decay: 5.0e-4
schedule: constant
tune: false
