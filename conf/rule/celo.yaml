_target_: torchlopt.learned.Celo
lstm_hidden_size: 64
param_inits: 1
ff_hidden_size: 4
ff_hidden_layers: 2
exp_mult: 0.001
step_mult: 0.1
train_phase: 1
