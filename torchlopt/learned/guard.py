"""Keeping a non-finite batch out of a drop-in optimizer's state, where it would stay for ever."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchlopt._distributed import is_sharded
from torchlopt._precision import widen

# On a GPU each read of the count is a stall, so skipped steps are reported at most this many steps late.
_STEPS_BETWEEN_READS = 100
_FLOAT32_MAX = torch.finfo(torch.float32).max


class Guard:
    """Decides whether a step may go ahead, and counts those that may not."""

    def __init__(self) -> None:
        self._skipped = 0
        self._unread: list[Tensor] = []

    @property
    def skipped_steps(self) -> int:
        """The count so far."""
        self._read()
        return self._skipped

    def allows(self, gradients_are_finite: Tensor | bool, loss: Tensor | None) -> Tensor | bool:
        """Whether to take this step. Given a tensor it answers with one, and does not wait for the device."""
        if not isinstance(gradients_are_finite, Tensor):
            allowed = gradients_are_finite and (loss is None or abs(float(loss)) <= _FLOAT32_MAX)
            self._count(0 if allowed else 1)
            return allowed
        verdict = gradients_are_finite
        if loss is not None:
            verdict = verdict & (loss.abs() <= _FLOAT32_MAX).to(verdict.device, non_blocking=verdict.is_cuda)
        self._unread.append(verdict)
        if len(self._unread) == _STEPS_BETWEEN_READS:
            self._read()
        return verdict

    def _read(self) -> None:
        if self._unread:
            verdicts, self._unread = self._unread, []
            self._count(torch.stack([verdict.to(verdicts[0].device) for verdict in verdicts]).tolist().count(False))

    def _count(self, skipped: int) -> None:
        self._skipped += skipped
        if skipped:
            warnings.warn(
                "LearnedOptimizer skipped a step, because the gradient, its square or the loss was not finite. "
                "Parameters and state were left as they were. If optimizer.skipped_steps keeps growing, the model "
                "has diverged: lower lr, or check the data.",
                RuntimeWarning,
                stacklevel=2,
            )


def all_finite(grads: Iterable[Tensor]) -> bool:
    """Whether every gradient's sum of squares is finite, as the second moments need."""
    sums: list[Any] = [widen(grad).square().sum() for grad in grads]
    sums = [total.full_tensor() if is_sharded(total) else total for total in sums]
    return bool(torch.stack([total.isfinite().to(sums[0].device) for total in sums]).all())
