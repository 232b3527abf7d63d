defaults:
  - run
  - rule: adafac_mlp
  - estimator: pes
  - tasks: digits
  - outer_optimizer: adam_cosine
  - _self_

# Outer steps.
steps: 1000
# The outer optimizer's learning rate.
lr: 0.003

# tasks.episodes.NAME replaces some of these for one task.
episodes:
  # Lengths are log-uniform between the two.
  min_length: ${.max_length}
  max_length: 100
  # Slots in each estimator; the ES estimators run a pair of particles in each.
  num_tasks: 8
  # null (the training loss), same_data, inner_valid or outer_valid.
  meta_loss_split: null
  # Rescale the tasks' weights at random: null, global, tensor or parameter.
  reparam: null
  reparam_range: [0.01, 100.0]
  # Multiply the rule's step by a hidden random factor: null, global or tensor.
  step_factor: null
  step_factor_range: [0.1, 10.0]
  # The share of an episode that passes before the rule helm2 learns where it ends.
  length_known_at: 0.0
  # Tell the rule helm2 how often each episode passes over the task's data.
  tell_epochs: false
  # null, or bfloat16 to run the tasks under autocast.
  autocast: null
  replay: true
  # Fuse what is replayed with Inductor. It takes up to a minute for each task.
  compile: false
# Estimators for each task. Ranks share out the estimators, so there must be one for each.
repeats: 1

init_theta_from_path: null
init_outer_state_from_path: null
reset_outer_iteration: false
init_seed: null
# Names of weights, or globs over them, that are not trained.
frozen: []

log_every: 20
checkpoint_every: 200
# Also keep a running mean of the weights, over about this many outer steps.
average_over: null
evaluation:
  every: 200
  num_steps: ${episodes.max_length}
  # Score only this many steps at an episode's end; null scores all.
  last_steps: null
  num_tasks: 8

hydra:
  help:
    header: |
      Meta-train a rule. Run it again with the same out= to resume.

        torchlopt meta-train rule=adafac_mlp estimator=pes tasks=digits out=outputs/first
