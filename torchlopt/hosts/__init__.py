"""Adapters for trainers that do not hand the loss to the optimizer. Only rules that read the loss need them."""

from typing import Any

from torch import Tensor

__all__ = ["observe_loss"]


def observe_loss(optimizer: Any, loss: Tensor | float) -> None:
    """Hand `loss` to a torchlopt optimizer, also behind Accelerate's wrapper. Any other optimizer is left alone."""
    while not hasattr(optimizer, "observe_loss") and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    if hasattr(optimizer, "observe_loss"):
        optimizer.observe_loss(loss)
