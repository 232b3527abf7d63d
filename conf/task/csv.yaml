# A network that predicts one column of your file from the others.
_target_: torchlopt.tasks.table_mlp
data:
  _target_: torchlopt.tasks.load_csv
  path: ???
  target: ???
  ignore: []
  categorical: []
  classify: null
  decimal_comma: false
  encoding: null
hidden_sizes: [64, 64]
dropout: 0.0
batch_size: 64
