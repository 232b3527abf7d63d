"""The loss that a training loop hands to an optimizer."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torchlopt._precision import widen


def is_scalar(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)


def scalar_loss(loss: Any) -> Tensor:
    if not is_scalar(loss):
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise ValueError(f"loss must be one number, got {found}. Pass the mean over the batch.")
    return (
        widen(loss.detach()).reshape(()).clone()
        if isinstance(loss, Tensor)
        else torch.tensor(loss, dtype=torch.float64)
    )
