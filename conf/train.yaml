defaults:
  - run
  - task: digits_mlp
  - optimizer: adam
  - _self_

# By default the task's own budget and target, where it has them.
steps: ${oc.select:task.benchmark.steps,1000}
target: ${oc.select:task.benchmark.target,null}
# Multiplies optimizer.lr. In a sweep, best takes the factor of the best finished run in the same folder.
lr_factor: 1.0
# The optimizer's name in reports. By default that of its option.
name: null
log_every: 50
# Batches that the final training and validation losses are averaged over.
valid_batches: 20

hydra:
  # Runs name their folders by their settings.
  sweep:
    subdir: .
  help:
    header: |
      Train one task with one optimizer.

        torchlopt train task=fashion_mlp optimizer=kfac
        torchlopt train task=csv task.data.path=houses.csv task.data.target=price
        torchlopt train optimizer=learned optimizer.weights=outputs/first/weights.safetensors
        torchlopt train -m optimizer=adam,kfac seed=0,1,2 out=outputs/mine
