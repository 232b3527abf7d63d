_target_: torchlopt.learned.Linear
tau: 8
scale: 0.001
base: 0.0
