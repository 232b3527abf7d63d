"""Reading parameters for the L2 penalty, and writing a step to them."""

import torch
from torch import Tensor

from torchlopt._precision import widen
from torchlopt._rounding import round_stochastically

# Squares of larger values, summed over a layer and divided by the damping, overflow float32.
_LARGEST_WEIGHT = 1e12


def penalised(param: Tensor) -> Tensor:
    """The values that the penalty reads: 0 for a mask such as -inf, NaN or the dtype's least value.

    The preconditioner would spread such an entry's decay over its whole layer.
    """
    return widen(param.where(param.abs() < min(torch.finfo(param.dtype).max, _LARGEST_WEIGHT), 0))


def plus_change(param: Tensor, change: Tensor, step: int) -> Tensor:
    """`param + change` in the parameter's dtype, rounded so that steps below its spacing add up."""
    return round_stochastically(widen(param) + change, param.dtype, step)


def add_change_(param: Tensor, change: Tensor, step: int) -> None:
    """Write `plus_change` to `param`."""
    if param.dtype == change.dtype:
        param.add_(change)
    else:
        param.copy_(plus_change(param, change, step))
