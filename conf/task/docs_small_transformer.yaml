_target_: torchlopt.tasks.char_transformer
data:
  _target_: torchlopt.tasks.load_python_docs
context: 32
width: 32
layers: 2
heads: 2
batch_size: 16
benchmark: {role: validation, steps: 800, target: 2.09}
