_target_: torchlopt.learned.LearnableSGDWD
initial_lr: 0.001
initial_weight_decay: 0.01
