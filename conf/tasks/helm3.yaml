# It shares no model and no data with the real tier's held-out tasks.
train:
  narrow_language: {_target_: &language torchlopt.experiments.miniatures.language_model, width: 32}
  deep_language: {_target_: *language, width: 64, layers: 2, batch_size: 8}
  tied_language: {_target_: *language, width: 48, tied: true, batch_size: 8}
  little_text: {_target_: *language, width: 48, batch_size: 8, rows: 1024}
  wide_language: {_target_: *language, width: 128}
  widest_language: {_target_: *language, width: 320}
  characters:
    _target_: torchlopt.tasks.char_transformer
    data: {_target_: torchlopt.tasks.load_python_docs}
    context: 16
    width: 32
    layers: 1
    heads: 2
    batch_size: 8

  tuned_text: {_target_: &tuned torchlopt.experiments.miniatures.fine_tuned, how: text}
  tuned_on_little: {_target_: *tuned, how: text, rows: 384}
  tuned_adapters: {_target_: *tuned, how: adapters, rows: 1024}
  tuned_labels: {_target_: *tuned, how: labels, rows: 512}
  encoder_top: {_target_: torchlopt.experiments.miniatures.encoder_top, model: sentence-transformers/all-MiniLM-L6-v2}
  whole_decoder: {_target_: torchlopt.experiments.miniatures.whole_decoder, model: EleutherAI/pythia-14m}
  resnet_block:
    _target_: torchlopt.experiments.miniatures.resnet_block
    data: &fashion {_target_: torchlopt.tasks.load_fashion_mnist}
    model: microsoft/resnet-18

  words: {_target_: &words torchlopt.experiments.miniatures.word_vectors}
  few_words: {_target_: *words, rows: 16384, batch_size: 256}
  ratings: {_target_: &ratings torchlopt.experiments.miniatures.ratings}
  few_ratings: {_target_: *ratings, rows: 16384, std: 0.05}

  halves:
    _target_: torchlopt.experiments.miniatures.image_halves
    data: &half {_target_: torchlopt.tasks.shrunk, data: *fashion, factor: 2}
  convnet:
    _target_: torchlopt.tasks.image_convnet
    data: &few {_target_: torchlopt.experiments.miniatures.few_images, data: *half, rows: 2048}
    channels: [8, 16]
    batch_size: 16
  autoencoder: {_target_: torchlopt.tasks.image_autoencoder, data: *half, hidden_sizes: [32, 8], batch_size: 32}
  large_batch_mlp:
    _target_: torchlopt.tasks.image_mlp
    data: &quarter {_target_: torchlopt.tasks.shrunk, data: *fashion, factor: 4}
    hidden_sizes: [48, 48]
    batch_size: 256
  long_mlp: {_target_: torchlopt.tasks.image_mlp, data: *quarter, hidden_sizes: [24, 24, 24], batch_size: 32}
  many_passes: {_target_: torchlopt.tasks.image_mlp, data: *few, hidden_sizes: [48, 48], batch_size: 64}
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

  two_players: {_target_: torchlopt.experiments.miniatures.two_players, data: *quarter}
  one_batch: {_target_: &batch torchlopt.experiments.miniatures.one_batch, data: *half}
  one_batch_dropout: {_target_: *batch, data: *fashion, rows: 60, dropout: 0.4}
  heat_equation: {_target_: torchlopt.experiments.miniatures.heat_equation}
  exact_curve: {_target_: &curve torchlopt.experiments.miniatures.curve, rows: 256, batch_size: null}
  noisy_curve: {_target_: *curve, inputs: 12, hidden_sizes: [48, 48], rows: 2048, batch_size: 64, noise: 0.5}
  unscaled_curve: {_target_: *curve, rows: 2048, noise: 0.02, input_scale: 5.0, target_scale: 100.0}
  augmented: {_target_: torchlopt.experiments.real.augmented_convnet, data: *few, channels: [8, 16], batch_size: 32}
  unscaled_line: {_target_: *curve, inputs: 10, hidden_sizes: [], noise: 0.02, input_scale: 0.1, target_scale: 30.0}

# A third hide a factor on the step. Those that hide their length are not told their epochs either.
episodes:
  narrow_language: {min_length: 150, max_length: 1500, step_factor: tensor, num_tasks: 2, compile: true}
  deep_language: {min_length: 100, max_length: 1500, num_tasks: 1, compile: true}
  tied_language: {min_length: 100, max_length: 1000, num_tasks: 2, length_known_at: 0.8, tell_epochs: false, compile: true}
  little_text: {min_length: 300, max_length: 2000, num_tasks: 1, compile: true}
  wide_language: {min_length: 100, max_length: 600, num_tasks: 1}
  widest_language: {min_length: 50, max_length: 120, num_tasks: 1}
  characters: {min_length: 300, max_length: 4000, num_tasks: 2, tell_epochs: false, compile: true}
  tuned_text: {min_length: 15, max_length: 300, num_tasks: 2, step_factor: global, compile: true}
  tuned_on_little: {min_length: 60, max_length: 400, num_tasks: 2, step_factor: global, compile: true}
  tuned_adapters: {min_length: 30, max_length: 600, num_tasks: 2, step_factor: global}
  tuned_labels: {min_length: 40, max_length: 400, num_tasks: 2, compile: true}
  encoder_top: {min_length: 15, max_length: 50, num_tasks: 1, step_factor: global}
  whole_decoder: {min_length: 20, max_length: 130, num_tasks: 1}
  resnet_block: {min_length: 40, max_length: 250, num_tasks: 1}
  words: {min_length: 100, max_length: 2000, step_factor: global, length_known_at: 0.8, tell_epochs: false, compile: true}
  few_words: {min_length: 100, max_length: 1500, num_tasks: 2, compile: true}
  ratings: {min_length: 300, max_length: 4000}
  few_ratings: {min_length: 200, max_length: 4000, step_factor: global}
  halves: {min_length: 60, max_length: 1500, num_tasks: 2, step_factor: global}
  convnet: {min_length: 200, max_length: 2500, num_tasks: 1, compile: true}
  autoencoder: {min_length: 100, max_length: 2000, num_tasks: 2, step_factor: tensor}
  large_batch_mlp: {min_length: 50, max_length: 2000, num_tasks: 2}
  long_mlp: {min_length: 1000, max_length: 10000, num_tasks: 2, length_known_at: 0.8, tell_epochs: false, compile: true}
  many_passes: {min_length: 200, max_length: 3000, num_tasks: 2}
  digits_mlp: {min_length: 100, max_length: 2000}
  regression: {min_length: 30, max_length: 1000, length_known_at: 1.0, tell_epochs: false}
  two_players: {min_length: 500, max_length: 2500, num_tasks: 1}
  one_batch: {min_length: 50, max_length: 500}
  one_batch_dropout: {min_length: 50, max_length: 500}
  heat_equation: {min_length: 500, max_length: 4000, num_tasks: 2, compile: true}
  exact_curve: {min_length: 200, max_length: 2000, num_tasks: 2}
  noisy_curve: {min_length: 200, max_length: 3000, num_tasks: 2}
  unscaled_curve: {min_length: 200, max_length: 2000, num_tasks: 2}
  unscaled_line: {min_length: 100, max_length: 1000}
  augmented: {min_length: 300, max_length: 2500, num_tasks: 2, compile: true}
