"""Optimizers as pure functions over pytrees of tensors."""

from torchlopt.transform.base import Transform, apply_updates
from torchlopt.transform.combine import chain, scale
from torchlopt.transform.rules import adam, sgd

__all__ = ["Transform", "adam", "apply_updates", "chain", "scale", "sgd"]
