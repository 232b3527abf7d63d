_target_: torchlopt.learned.LearnableSGDM
initial_lr: 0.01
initial_momentum: 0.9
