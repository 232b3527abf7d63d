_target_: torchlopt.learned.NNAdam
lstm_hidden_size: 32
output_scale: 0.01
decay_strength: 0.0
initial_learning_rate: 0.0001
initial_beta1: 0.9
initial_beta2: 0.999
initial_epsilon: 1.0e-8
