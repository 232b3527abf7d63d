_target_: torchlopt.learned.GradGram
tau: 8
scale_grad: 0.001
scale_gram: 0.001
base_grad: 0.0
base_gram: 0.0
