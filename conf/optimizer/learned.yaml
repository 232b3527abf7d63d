_target_: torchlopt.LearnedOptimizer
weights: helm-v1
num_steps: ${steps}
lr: 1.0
weight_decay: 0.0
fused: true
schedule: constant
