_target_: torchlopt.learned.PerParamMLP
decay: 0.9
hidden_size: 64
