_target_: torchlopt.adam
learning_rate: ${lr}
b1: 0.9
b2: 0.999
