_target_: torchlopt.learned.rules.helm2.Helm2
hidden_size: 12
