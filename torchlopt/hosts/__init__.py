"""Adapters for trainers. They hand the loss to the rules that read it, and the run's length to `Helm`."""

from typing import Any

from torch import Tensor

__all__ = ["observe_loss"]


def observe_loss(optimizer: Any, loss: Tensor | float) -> None:
    """Hand `loss` to a torchlopt optimizer, also behind Accelerate's wrapper. Any other optimizer is left alone."""
    if hasattr(optimizer := _unwrapped(optimizer), "observe_loss"):
        optimizer.observe_loss(loss)


def _unwrapped(optimizer: Any) -> Any:
    while not hasattr(optimizer, "observe_loss") and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer
