_target_: torchlopt.learned.Momentum
initial_lr: 0.001
initial_mass: 0.8
