# K-FAC that chooses its own learning rate, momentum and damping.
_target_: torchlopt.KFAC
use_adaptive_learning_rate: true
use_adaptive_momentum: true
use_adaptive_damping: true
weight_decay: 0.0
