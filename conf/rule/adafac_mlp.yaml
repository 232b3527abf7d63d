# step_mult is 100 times the published one, to suit runs of minutes.
_target_: torchlopt.learned.AdafacMLP
hidden_size: 8
hidden_layers: 2
exp_mult: 0.001
step_mult: 0.1
