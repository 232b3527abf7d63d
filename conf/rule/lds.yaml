_target_: torchlopt.learned.LDS
num_units: 8
rec_scale: 0.5
