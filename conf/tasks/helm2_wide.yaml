# The second stage. With narrow models alone, the controller takes far too large steps on wide ones.
defaults:
  - helm2
  - _self_

train:
  llama:
    _target_: &real torchlopt.experiments.real.language_model
    data: &source {_target_: torchlopt.experiments.real.python_source}
    width: 256
    vocabulary: 1024
    context: 32
  widest_language: {_target_: torchlopt.experiments.miniatures.language_model, width: 512}
  gpt2: {_target_: *real, data: *source, architecture: gpt2, width: 256, vocabulary: 1024, context: 16}
  long_llama: {_target_: *real, data: *source, width: 128, vocabulary: 1024, context: 16}
  rare_words: {_target_: torchlopt.experiments.miniatures.word_vectors, vocabulary: 8192, rows: 262144, batch_size: 512}

episodes:
  llama: {min_length: 50, max_length: 160, num_tasks: 1, compile: false}
  widest_language: {min_length: 50, max_length: 120, num_tasks: 1, compile: false}
  gpt2: {min_length: 50, max_length: 160, num_tasks: 1, compile: false, length_known_at: 0.8}
  long_llama: {min_length: 100, max_length: 400, num_tasks: 1, compile: false}
  rare_words: {min_length: 500, max_length: 3000, num_tasks: 1}
