_target_: torchlopt.meta.FullGrad
loss_type: avg
recompute_every: null
