# step_mult is 30 times the published one, to suit runs of minutes.
_target_: torchlopt.learned.AdafacMLP
hidden_size: 32
hidden_layers: 2
exp_mult: 0.001
step_mult: 0.03
