_target_: torchlopt.learned.LearnableAdam
initial_lr: 0.001
initial_beta1: 0.9
initial_beta2: 0.999
initial_epsilon: 1.0e-8
