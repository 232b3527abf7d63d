_target_: torchlopt.tasks.char_transformer
data:
  _target_: torchlopt.tasks.load_python_code
context: 48
width: 48
layers: 1
heads: 3
batch_size: 12
benchmark: {role: validation, preset: held_out, steps: 1100, target: 1.76}
