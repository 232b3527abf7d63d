# adam_cosine with a pull towards 0, so that weights which the loss barely feels do not wander with the noise.
_target_: torchlopt.chain
_args_:
  - _target_: torchlopt.clip_by_global_norm
    max_norm: 1.0
  - _target_: torchlopt.adam
    learning_rate: ${lr}
  - _target_: torchlopt.add_decayed_weights
    weight_decay: -0.003
  - _target_: torchlopt.scale_by_schedule
    step_size_fn:
      _target_: torchlopt.warmup_cosine_decay_schedule
      init_value: 1.0
      peak_value: 1.0
      warmup_steps: 0
      decay_steps: ${steps}
