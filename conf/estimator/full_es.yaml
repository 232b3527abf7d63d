_target_: torchlopt.meta.FullES
std: 0.01
loss_type: avg
recompute_samples: 50
clip_loss_diff: null
sign_delta_loss_scalar: null
