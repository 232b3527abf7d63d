_target_: torchlopt.learned.Helm
hidden_size: 12
