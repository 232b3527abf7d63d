_target_: torchlopt.learned.LearnableSGD
initial_lr: 0.01
