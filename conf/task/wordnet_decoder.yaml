# All of a pretrained decoder.
_target_: torchlopt.experiments.real.decoder
data:
  _target_: torchlopt.experiments.real.wordnet
  folder: null
model: distilbert/distilgpt2
lora_rank: null
context: 64
batch_size: 4
benchmark:
  tier: real
  role: held_out
  steps: 20
  shuffle: true
  valid_batches: 6
  valid_points: 2
  adam_lr: 3.0e-4
  warmup_steps: 1
  soap_side: 1024
  helm_lr: 0.1
