# GPT-2's size, on your text. For a GPU.
_target_: torchlopt.experiments.real.language_model
data:
  _target_: torchlopt.experiments.real.text_file
  path: ???
  encoding: null
architecture: gpt2
width: 768
layers: 12
vocabulary: 50304
context: 1024
batch_size: 16
benchmark:
  tier: gpu
  steps: 2000
  shuffle: true
  autocast: bfloat16
  adam_lr: 6.0e-4
  warmup_steps: 100
