"""Optimizers as pure functions over pytrees of tensors."""

from torchlopt.transform.base import Transform, apply_updates
from torchlopt.transform.combine import chain, scale
from torchlopt.transform.regularise import add_decayed_weights, clip_by_global_norm
from torchlopt.transform.rules import adam, sgd
from torchlopt.transform.schedules import linear_schedule, scale_by_schedule, warmup_cosine_decay_schedule

__all__ = [
    "Transform",
    "adam",
    "add_decayed_weights",
    "apply_updates",
    "chain",
    "clip_by_global_norm",
    "linear_schedule",
    "scale",
    "scale_by_schedule",
    "sgd",
    "warmup_cosine_decay_schedule",
]
