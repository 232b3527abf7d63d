# The second stage of helm_v3. With shallow transformers alone, the controller's steps on deep ones come out too short.
defaults:
  - helm3
  - _self_

train:
  narrow_gpt:
    _target_: &gpt torchlopt.experiments.real.character_gpt
    data: &docs {_target_: torchlopt.tasks.load_python_docs}
    width: 48
    heads: 2
    context: 32
  deep_gpt: {_target_: *gpt, data: *docs, width: 96, heads: 2, context: 16}
  wide_gpt: {_target_: *gpt, data: *docs, width: 128, layers: 3, context: 32}

episodes:
  narrow_gpt: {min_length: 500, max_length: 1500, num_tasks: 1}
  deep_gpt: {min_length: 400, max_length: 1200, num_tasks: 1}
  wide_gpt: {min_length: 250, max_length: 700, num_tasks: 1, tell_epochs: false}
