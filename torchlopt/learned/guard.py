"""Keeping a non-finite batch out of a drop-in optimizer's state, where it would stay for ever."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from torchlopt._precision import widen


class Guard:
    """Decides whether a step may go ahead, and counts those that may not."""

    def __init__(self) -> None:
        self.skipped_steps = 0

    def allows(self, gradients_are_finite: bool, loss: Tensor | None) -> bool:
        """Whether to take this step. A refusal is counted, and warned of."""
        if gradients_are_finite and (loss is None or bool(loss.isfinite())):
            return True
        self.skipped_steps += 1
        cause = "loss is not finite" if gradients_are_finite else "gradient is not finite, or its square overflows"
        warnings.warn(
            f"LearnedOptimizer skipped a step, because the {cause}. Parameters and state are unchanged. "
            "If optimizer.skipped_steps keeps growing, the model has diverged: lower lr, or check the data.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False


def all_finite(grads: Iterable[Tensor]) -> bool:
    """Whether every gradient's sum of squares is finite, as the second moments need."""
    sums = [widen(grad).square().sum() for grad in grads]
    return bool(torch.stack([total.isfinite().to(sums[0].device) for total in sums]).all())
