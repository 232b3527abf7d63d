# Adapters on a pretrained decoder.
_target_: torchlopt.experiments.real.decoder
data:
  _target_: torchlopt.experiments.real.python_source
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 8
context: 64
batch_size: 4
benchmark:
  tier: real
  role: validation
  steps: 30
  shuffle: true
  valid_batches: 4
  valid_points: 3
  adam_lr: 3.0e-3
  warmup_steps: 2
  soap_side: 1024
