# helm-v1, with its multiplier tuned as the others' rates are.
defaults:
  - learned
  - _self_

lr: ${oc.select:task.benchmark.helm_lr,1.0}
