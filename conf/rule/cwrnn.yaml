_target_: torchlopt.learned.CWRNN
cell: gru
num_units: 16
input_scale: raw
output_scale: 0.1
gate_bias: 0.0
forget_bias: 1.0
