_target_: torchlopt.learned.Helm2
hidden_size: 12
