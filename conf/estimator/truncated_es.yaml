_target_: torchlopt.meta.TruncatedES
unroll_length: 20
std: 0.01
sign_delta_loss_scalar: null
