# A network on two arrays of your file.
_target_: torchlopt.tasks.table_mlp
data:
  _target_: torchlopt.tasks.load_npz
  path: ???
  x: x
  y: y
hidden_sizes: [64, 64]
dropout: 0.0
batch_size: 64
