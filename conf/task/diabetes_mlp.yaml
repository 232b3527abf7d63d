_target_: torchlopt.tasks.table_mlp
data:
  _target_: torchlopt.tasks.load_diabetes
hidden_sizes: [128, 128]
dropout: 0.3
batch_size: 128
benchmark: {role: training, steps: 4100, target: 0.0712}
