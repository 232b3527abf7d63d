_target_: torchlopt.tasks.table_mlp
data:
  _target_: torchlopt.tasks.load_auto_mpg
hidden_sizes: [96, 96, 96]
dropout: 0.1
batch_size: 128
benchmark: {role: validation, preset: held_out, steps: 3800, target: 0.0171}
