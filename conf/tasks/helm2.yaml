# What helm-v2 is meta-trained on. It shares no model and no data with the real tier's held-out tasks.
train:
  narrow_language: {_target_: &language torchlopt.experiments.miniatures.language_model, width: 32}
  deep_language: {_target_: *language, width: 64, layers: 2}
  wide_language: {_target_: *language, width: 128, batch_size: 32}
  tied_language: {_target_: *language, width: 48, tied: true, batch_size: 8}
  characters:
    _target_: torchlopt.tasks.char_transformer
    data: {_target_: torchlopt.tasks.load_python_docs}
    context: 16
    width: 32
    layers: 1
    heads: 2
    batch_size: 8

  tuned_text: {_target_: &tuned torchlopt.experiments.miniatures.fine_tuned, how: text}
  tuned_adapters: {_target_: *tuned, how: adapters}
  tuned_labels: {_target_: *tuned, how: labels}
  encoder_top: {_target_: torchlopt.experiments.miniatures.encoder_top, model: sentence-transformers/all-MiniLM-L6-v2}

  words: {_target_: &words torchlopt.experiments.miniatures.word_vectors}
  few_words: {_target_: *words, rows: 16384, batch_size: 256}
  ratings: {_target_: &ratings torchlopt.experiments.miniatures.ratings}
  few_ratings: {_target_: *ratings, rows: 16384, std: 0.05}

  halves:
    _target_: torchlopt.experiments.miniatures.image_halves
    data: &half
      _target_: torchlopt.tasks.shrunk
      data: &fashion {_target_: torchlopt.tasks.load_fashion_mnist}
      factor: 2
  convnet: {_target_: torchlopt.tasks.image_convnet, data: *half, channels: [8, 16], batch_size: 16}
  autoencoder: {_target_: torchlopt.tasks.image_autoencoder, data: *half, hidden_sizes: [32, 8], batch_size: 32}
  large_batch_mlp:
    _target_: torchlopt.tasks.image_mlp
    data: &quarter {_target_: torchlopt.tasks.shrunk, data: *fashion, factor: 4}
    hidden_sizes: [48, 48]
    batch_size: 256
  long_mlp: {_target_: torchlopt.tasks.image_mlp, data: *quarter, hidden_sizes: [24, 24, 24], batch_size: 32}
  many_passes:
    _target_: torchlopt.tasks.image_mlp
    data: {_target_: torchlopt.experiments.miniatures.few_images, data: *half, rows: 8192}
    hidden_sizes: [32, 32]
    batch_size: 64
  digits_mlp:
    _target_: torchlopt.tasks.image_mlp
    data: {_target_: torchlopt.tasks.load_digits}
    hidden_sizes: [32]
    batch_size: 32
  regression:
    _target_: torchlopt.tasks.table_mlp
    data: {_target_: torchlopt.tasks.load_diabetes}
    hidden_sizes: [24, 24]
    batch_size: 32

# Each task takes about the same time. Half of them hide a factor on the step, and a third hide their length.
episodes:
  narrow_language: {min_length: 100, max_length: 1000, step_factor: tensor}
  deep_language: {min_length: 60, max_length: 400, num_tasks: 2, length_known_at: 0.8}
  wide_language: {min_length: 60, max_length: 250, num_tasks: 1}
  tied_language: {min_length: 60, max_length: 800, step_factor: global}
  characters: {min_length: 100, max_length: 3000, length_known_at: 0.8}
  tuned_text: {min_length: 15, max_length: 300, step_factor: global}
  tuned_adapters: {min_length: 15, max_length: 400, step_factor: global}
  tuned_labels: {min_length: 20, max_length: 300, step_factor: global, length_known_at: 0.8}
  encoder_top: {min_length: 15, max_length: 50, num_tasks: 1, step_factor: global}
  words: {min_length: 100, max_length: 3000, step_factor: global, length_known_at: 0.8}
  few_words: {min_length: 100, max_length: 2000}
  ratings: {min_length: 300, max_length: 4000}
  few_ratings: {min_length: 100, max_length: 4000, step_factor: global}
  halves: {min_length: 60, max_length: 1500, step_factor: global}
  convnet: {min_length: 50, max_length: 1000, length_known_at: 1.0}
  autoencoder: {min_length: 100, max_length: 2000, step_factor: tensor}
  large_batch_mlp: {min_length: 50, max_length: 2000}
  long_mlp: {min_length: 1000, max_length: 10000, length_known_at: 0.8}
  many_passes: {min_length: 500, max_length: 5000}
  digits_mlp: {min_length: 100, max_length: 3000}
  regression: {min_length: 30, max_length: 2000, length_known_at: 1.0}
