# A transformer on the characters of your file.
_target_: torchlopt.tasks.char_transformer
data:
  _target_: torchlopt.tasks.load_text
  path: ???
  encoding: null
context: 64
width: 64
layers: 2
heads: 4
batch_size: 32
