# The loss is the task's own, unless you add +optimizer.loss=NAME.
_target_: torchlopt.KFAC
lr: ${oc.select:task.benchmark.kfac_lr,0.1}
# normalized or classic. null is the first, unless a checkpoint was saved by the other.
method: null
# For these three, null is the method's own.
damping: null
momentum: null
weight_decay: null
norm_constraint: auto
estimation_mode: fisher_gradients
# With both null, they grow as training goes on.
curvature_update_period: null
inverse_update_period: null
schedule: ${oc.select:task.benchmark.schedule,cosine}
