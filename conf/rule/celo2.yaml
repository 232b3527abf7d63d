_target_: torchlopt.learned.Celo2
hidden_size: 8
hidden_layers: 2
lr: 0.01
weight_decay: 0.0
