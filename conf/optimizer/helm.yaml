# Helm as it ships. With optimizer.tune=true a sweep tunes its multiplier.
_target_: torchlopt.Helm
weights: helm-v2
# null leaves the end open.
num_steps: ${steps}
lr: 1.0
# null lets Helm choose.
weight_decay: null
fused: true
schedule: constant
tune: false
