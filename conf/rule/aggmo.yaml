_target_: torchlopt.learned.AggMo
num_terms: 3
