_target_: torchlopt.tasks.char_lstm
data:
  _target_: torchlopt.tasks.load_python_code
context: 32
width: 64
batch_size: 16
benchmark: {role: validation, preset: held_out, steps: 1400, target: 1.54}
