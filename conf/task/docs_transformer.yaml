_target_: torchlopt.tasks.char_transformer
data:
  _target_: torchlopt.tasks.load_python_docs
context: 64
width: 64
layers: 2
heads: 4
batch_size: 32
