defaults:
  - run
  - task: digits_mlp
  - optimizer: adam
  - _self_

steps: 1000
log_every: 50
# Batches that the final validation loss is averaged over.
valid_batches: 20

hydra:
  help:
    header: |
      Train one task with one optimizer.

        torchlopt train task=fashion_mlp optimizer=adam optimizer.lr=3e-3
        torchlopt train optimizer=learned optimizer.weights=outputs/first/weights.safetensors
