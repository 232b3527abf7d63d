_target_: torchlopt.learned.VeLO
lstm_hidden_size: 32
param_inits: 8
ff_hidden_size: 4
ff_hidden_layers: 2
exp_mult: 0.001
step_mult: 0.001
ff_mult: 100.0
