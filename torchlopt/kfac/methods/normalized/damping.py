"""The damped inverses of factors that have a mean eigenvalue of 1, and which layers' turn it is to get new ones."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from torchlopt.kfac.curvature.inversion import inverse_or_nan

# A piece of G with as many samples as features gets this much more damping: else the directions that no sample has met
# would get the largest steps.
SHRINKAGE = 3.0
# A layer with this few inputs may read raw features, each in its own unit. One whose mean square is below the next
# share of their mean gets less damping, or it would hardly be learned.
FEW_INPUTS, SMALL_INPUT, _LEAST_DAMPED = 64, 0.1, 1e-6


def shift_for(factor: Tensor, damping: float) -> float:
    """What is added to a factor's diagonal. Less than its own rounding errors would be no damping."""
    return max(damping, 8 * factor.shape[-1] * torch.finfo(factor.dtype).eps)


def damped_inverses(pieces: Tensor, name: str, damping: float, samples: Tensor, relief: float) -> Tensor:
    """Of a stack of pieces of "A" or "G", which it overwrites. Those that fail are NaN. G had so many `samples`.

    A small input's damping shrinks with its mean square to the power `relief`. At 1 it gets its natural gradient,
    and at 0.5 a step as large as the others'.
    """
    diagonals = pieces.diagonal(dim1=1, dim2=2)
    shift: Tensor | float = shift_for(pieces, damping)
    if name == "G":
        shift = shift + SHRINKAGE * pieces.shape[-1] / (samples + 1)
    elif relief:
        shift = shift * torch.where(diagonals > 0, (diagonals / SMALL_INPUT).clamp_(_LEAST_DAMPED, 1) ** relief, 1)
    diagonals.add_(shift)
    return inverse_or_nan(pieces)


def shares_of_work(costs: Sequence[int]) -> list[float]:
    """For each inversion, the share of all that is done when it is half done."""
    return [(done - cost / 2) / sum(costs) for cost, done in zip(costs, itertools.accumulate(costs), strict=True)]
