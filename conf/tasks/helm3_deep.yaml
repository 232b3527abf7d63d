# The second stage of helm_v3. With shallow transformers alone, the controller's steps on deep ones come out too short.
# And if every run on little data is told its epochs, it unlearns the decay that an untold run needs.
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
  untold_words: {_target_: torchlopt.experiments.miniatures.word_vectors, rows: 16384, batch_size: 256}
  untold_ratings: {_target_: torchlopt.experiments.miniatures.ratings, rows: 16384, std: 0.05}
  exact_line:
    _target_: torchlopt.experiments.miniatures.curve
    inputs: 64
    hidden_sizes: []
    rows: 256
    batch_size: null
    noise: 0.002
    target_scale: 100.0

episodes:
  narrow_gpt: {min_length: 500, max_length: 1500, num_tasks: 1}
  deep_gpt: {min_length: 400, max_length: 1200, num_tasks: 1}
  wide_gpt: {min_length: 250, max_length: 700, num_tasks: 1, tell_epochs: false}
  untold_words: {min_length: 300, max_length: 1500, num_tasks: 2, tell_epochs: false, compile: true}
  untold_ratings: {min_length: 500, max_length: 3000, tell_epochs: false}
  exact_line: {min_length: 200, max_length: 800}
