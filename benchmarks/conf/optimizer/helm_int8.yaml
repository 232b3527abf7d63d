# Helm with its smallest state.
defaults:
  - helm
  - _self_

momentum_dtype: {_target_: hydra.utils.get_object, path: torch.int8}
