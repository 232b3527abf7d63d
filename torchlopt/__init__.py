"""Learned optimizers and their meta-training for PyTorch."""

from torchlopt import accumulate, learned, meta, tasks
from torchlopt.learned.optimizer import LearnedOptimizer
from torchlopt.optim import TransformOptimizer
from torchlopt.transform import (
    Transform,
    adam,
    add_decayed_weights,
    apply_updates,
    chain,
    clip_by_global_norm,
    linear_schedule,
    scale,
    scale_by_schedule,
    sgd,
    warmup_cosine_decay_schedule,
)

__all__ = [
    "LearnedOptimizer",
    "Transform",
    "TransformOptimizer",
    "accumulate",
    "adam",
    "add_decayed_weights",
    "apply_updates",
    "chain",
    "clip_by_global_norm",
    "learned",
    "linear_schedule",
    "meta",
    "scale",
    "scale_by_schedule",
    "sgd",
    "tasks",
    "warmup_cosine_decay_schedule",
]
