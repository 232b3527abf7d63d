# The loss is the task's own, unless you add +optimizer.loss=NAME.
_target_: torchlopt.KFAC
lr: ${oc.select:task.benchmark.kfac_lr,0.1}
# A number selects the classic method.
damping: null
# null is the method's own.
momentum: null
weight_decay: 0.0
norm_constraint: auto
estimation_mode: fisher_gradients
# With both null, they grow as training goes on.
curvature_update_period: null
inverse_update_period: null
schedule: cosine
