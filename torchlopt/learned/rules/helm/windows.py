"""Cutting Helm's tensors into windows of bounded size, and batching those that are alike."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlopt.learned.kernels.tensor_table import upload

# A window's temporaries are about ten times its size. Below the least, launches would cost more than the work.
_SHARE_OF_THE_MODEL, _LEAST_ELEMENTS, _MOST_ELEMENTS = 1 / 16, 2**15, 2**23


class Window(NamedTuple):
    """Part of one tensor's work.

    Attributes:
        kind: Windows are batched if they agree in this and in their views' shapes.
        views: Into the state.
        where: Whatever else its user needs, such as the place of its gradient.
    """

    tensor: int
    kind: Any
    views: tuple[Tensor, ...]
    where: Any = None


class Batch:
    """Windows of different tensors, stepped as one stack."""

    def __init__(self, windows: list[Window], device: torch.device) -> None:
        self.windows, self.kind = windows, windows[0].kind
        self.like = windows[0].views[0]
        self._tensors = upload([window.tensor for window in windows], device)

    def read(self, which: int) -> Tensor:
        """The stack of each window's view number `which`."""
        return self.stack([window.views[which] for window in self.windows])

    def stack(self, tensors: list[Tensor]) -> Tensor:
        """One tensor for each window, in the state's dtype. It may be a view."""
        return (tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)).to(self.like.dtype)

    def write(self, which: int, stack: Tensor) -> None:
        """The reverse of `read`."""
        torch._foreach_copy_([window.views[which] for window in self.windows], stack.unbind())

    def own(self, table: Tensor) -> tuple[Tensor, ...]:
        """The columns of a table with a row for each tensor, shaped to broadcast over the stack."""
        rows = table[self._tensors].to(self.like)
        return rows.view(*rows.shape, *[1] * self.like.ndim).unbind(1)

    def add_sums_(self, table: Tensor, *stacks: Tensor) -> None:
        """Add each window's sum of each stack to its tensor's row."""
        sums = torch.stack([stack.flatten(1).sum(1) if stack.ndim > 1 else stack for stack in stacks], 1)
        table.index_add_(0, self._tensors, sums.to(table))


def budget(elements: int) -> int:
    """The most elements in one batch, for a model of this many."""
    return min(max(int(elements * _SHARE_OF_THE_MODEL), _LEAST_ELEMENTS), _MOST_ELEMENTS)


def stretches(length: int, most: int, multiple: int = 1) -> Iterator[slice]:
    """Cut `length` into stretches of up to `most`, or else of `multiple`, that begin at its multiples."""
    step = max(most - most % multiple, multiple)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def batches(windows: Iterable[Window], most: int, device: torch.device) -> list[Batch]:
    """No batch has two windows of one tensor, so its sums are added in a fixed order."""
    alike: dict[Hashable, list[Window]] = {}
    seen: dict[int, int] = {}
    for window in windows:
        turn = seen[window.tensor] = seen.get(window.tensor, -1) + 1
        forms = tuple((view.shape, view.dtype, view.device) for view in window.views)
        alike.setdefault((turn, window.kind, forms), []).append(window)
    return [
        Batch(group[part], device)
        for group in alike.values()
        for part in stretches(len(group), most // max(view.numel() for view in group[0].views))
    ]
