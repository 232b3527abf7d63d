_target_: torchlopt.meta.TruncatedGrad
unroll_length: 10
recompute_every: null
