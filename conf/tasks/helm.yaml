# What helm-v1 was meta-trained on. It uses none of the held-out tasks' data.
train:
  char_transformer:
    _target_: torchlopt.tasks.char_transformer
    data: &docs {_target_: torchlopt.tasks.load_python_docs}
    context: 16
    width: 32
    layers: 1
    heads: 2
    batch_size: 8
  narrow_char_transformer:
    _target_: torchlopt.tasks.char_transformer
    data: *docs
    context: 16
    width: 16
    layers: 2
    heads: 2
    batch_size: 12
  pretrained_char_transformer:
    _target_: torchlopt.tasks.pretrained
    steps: 3000
    task:
      _target_: torchlopt.tasks.char_transformer
      data: *docs
      context: 8
      width: 32
      layers: 1
      heads: 2
      batch_size: 8
  convnet:
    _target_: torchlopt.tasks.image_convnet
    data: &half
      _target_: torchlopt.tasks.shrunk
      data: &fashion {_target_: torchlopt.tasks.load_fashion_mnist}
      factor: 2
    channels: [8, 16]
    batch_size: 16
  mlp:
    _target_: torchlopt.tasks.image_mlp
    data: *fashion
    hidden_sizes: [32]
    batch_size: 64
  large_batch_mlp:
    _target_: torchlopt.tasks.image_mlp
    data: &quarter {_target_: torchlopt.tasks.shrunk, data: *fashion, factor: 4}
    hidden_sizes: [48, 48]
    batch_size: 256
  small_batch_mlp:
    _target_: torchlopt.tasks.image_mlp
    data: *quarter
    hidden_sizes: [32, 32, 32, 32]
    batch_size: 16
  wide_mlp:
    _target_: torchlopt.tasks.image_mlp
    data: *quarter
    hidden_sizes: [192, 192]
    batch_size: 64
  pretrained_mlp:
    _target_: torchlopt.tasks.pretrained
    steps: 5000
    lr: 0.003
    task:
      _target_: torchlopt.tasks.image_mlp
      data: *half
      hidden_sizes: [64]
      batch_size: 32
  autoencoder:
    _target_: torchlopt.tasks.image_autoencoder
    data: *half
    hidden_sizes: [32, 8]
    batch_size: 32
  digits_mlp:
    _target_: torchlopt.tasks.image_mlp
    data: {_target_: torchlopt.tasks.load_digits}
    hidden_sizes: [8]
    batch_size: 32
  dropout_regression:
    _target_: torchlopt.tasks.table_mlp
    data: &diabetes {_target_: torchlopt.tasks.load_diabetes}
    hidden_sizes: [64, 64]
    dropout: 0.3
    batch_size: 64
  regression:
    _target_: torchlopt.tasks.table_mlp
    data: *diabetes
    hidden_sizes: [24, 24]
    batch_size: 64
