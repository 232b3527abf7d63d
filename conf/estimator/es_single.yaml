_target_: torchlopt.meta.ESSingle
trunc_length: 10
std: 0.01
sign_delta_loss_scalar: null
