"""Learned optimizers and their meta-training for PyTorch."""

from torchlopt import learned, meta, tasks
from torchlopt.learned.optimizer import LearnedOptimizer
from torchlopt.optim import TransformOptimizer
from torchlopt.transform import Transform, adam, apply_updates, chain, scale, sgd

__all__ = [
    "LearnedOptimizer",
    "Transform",
    "TransformOptimizer",
    "adam",
    "apply_updates",
    "chain",
    "learned",
    "meta",
    "scale",
    "sgd",
    "tasks",
]
