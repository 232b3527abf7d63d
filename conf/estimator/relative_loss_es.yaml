# A pair votes by the relative gap of its final losses, up to a limit. So a task that is near its best stops pulling,
# and a bad one keeps its whole vote, whatever the scale of their losses.
_target_: torchlopt.meta.FullES
std: 0.05
loss_type: last_recompute
recompute_samples: 16
relative: true
clip_loss_diff: 0.005
