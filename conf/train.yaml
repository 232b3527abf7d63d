defaults:
  - run
  - task: digits_mlp
  - optimizer: adam
  - _self_

# By default the task's own budget and target, where it has them.
steps: ${oc.select:task.benchmark.steps,1000}
target: ${oc.select:task.benchmark.target,null}
# Multiplies optimizer.lr. In a sweep, best takes the settings of the best finished run in the same folder, and
# extend searches on from their grid, with up to max_extensions trials in each setting's turn.
lr_factor: 1.0
max_extensions: 4
# What is best: train_loss, valid_loss or a metric. With best_ before it, at a run's best point and not at its end.
rank_by: train_loss
# The optimizer's name in reports. By default that of its option.
name: null
log_every: 50
# Batches that the final training loss and each validation are averaged over, and the number of validations.
valid_batches: ${oc.select:task.benchmark.valid_batches,20}
valid_points: ${oc.select:task.benchmark.valid_points,10}
# Of accuracy, perplexity, rmse, and functions f(outputs, targets) as max:module.f or min:module.f.
metrics: ${oc.select:task.benchmark.metrics,[]}

# Pass over the rows in turn, and do not draw them with replacement.
shuffle: ${oc.select:task.benchmark.shuffle,false}
# The largest norm of a step's gradient, or null.
clip: ${oc.select:task.benchmark.clip,null}
# Batches in each step, on each rank.
accumulate: 1
# null or bfloat16.
autocast: ${oc.select:task.benchmark.autocast,null}
compile: false
# Under torchrun: ddp or fsdp2.
parallel: ddp
# With a number of steps, the same command resumes from its last checkpoint.
checkpoint_every: null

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
