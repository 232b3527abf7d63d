# Only which partner of a pair ends lower counts, so tasks weigh the same whatever the scale of their losses.
_target_: torchlopt.meta.FullES
std: 0.08
loss_type: last_recompute
recompute_samples: 16
clip_loss_diff: null
sign_delta_loss_scalar: 0.01
