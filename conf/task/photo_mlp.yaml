_target_: torchlopt.tasks.table_mlp
data:
  _target_: torchlopt.tasks.load_photo
hidden_sizes: [96, 96, 96]
dropout: 0.0
batch_size: 512
benchmark: {role: validation, preset: held_out, steps: 3000, target: 0.0778}
