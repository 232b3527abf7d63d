"""Stacking the pieces of different tensors that are alike, so that one torch operation serves them all."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlopt import _cuda_graph
from torchlopt.learned.helm.pieces import stretches
from torchlopt.learned.kernels.tensor_table import upload


class Item(NamedTuple):
    """A part of one tensor's work.

    Attributes:
        views: Of the state. Their last three axes are matrices, rows and columns.
        first_matrix: The place of its first matrix among all of the model's.
        form: Items are batched if they agree in this, and in their views' shapes, dtypes and devices.
        source: What it was made from.
    """

    tensor: int
    views: dict[str, Tensor]
    first_matrix: int
    form: Any
    source: Any = None


class Batch:
    """Items of different tensors, as one stack of matrices. Tables lie on `device`, and the items may not."""

    def __init__(self, items: list[Item], device: torch.device) -> None:
        self.items, self.form = items, items[0].form
        self.cache: dict[str, Tensor] = {}
        self.like = next(iter(items[0].views.values()))
        own = range(self.like.shape[-3])
        self.tensors = upload([item.tensor for item in items], device)
        self._tensor_of_matrix = upload([item.tensor for item in items for _ in own], device)
        self.matrices = upload([item.first_matrix + place for item in items for place in own], device)

    def read(self, name: str, half: int | None = None) -> Tensor:
        """The stack of these views, or of one half of a factor: its moments or its roots. It may be a view."""
        return self.stack(self._views(name, half))

    def write(self, name: str, stack: Tensor, half: int | None = None) -> None:
        """The reverse of `read`."""
        torch._foreach_copy_(self._views(name, half), stack.chunk(len(self.items), -3))

    def stack(self, tensors: list[Tensor]) -> Tensor:
        """One tensor for each item, in the state's dtype."""
        return (tensors[0] if len(tensors) == 1 else torch.cat(tensors, -3)).to(self.like.dtype)

    def columns(self, table: Tensor) -> tuple[Tensor, ...]:
        """Of a table with a row for each tensor, shaped to broadcast over the stack."""
        return self.here(table[self._tensor_of_matrix])[..., None, None].unbind(1)

    def here(self, values: Tensor) -> Tensor:
        return _cuda_graph.to_device(values, self.like.device, self.like.dtype if values.is_floating_point() else None)

    def add_to_(self, table: Tensor, by_matrix: Tensor) -> None:
        """Add each matrix's values to its tensor's row. No row is added to twice, so a GPU gives the same bits."""
        by_item = (
            by_matrix if len(by_matrix) == len(self.items) else by_matrix.unflatten(0, (len(self.items), -1)).sum(1)
        )
        table.index_add_(0, self.tensors, by_item.to(table))

    def _views(self, name: str, half: int | None) -> list[Tensor]:
        return [item.views[name] if half is None else item.views[name][half] for item in self.items]


def batches_of(items: Iterable[tuple[Item, int]], most: int, device: torch.device) -> list[Batch]:
    """Of items and their sizes, into batches of up to `most` in size. Each tensor's items keep their order."""
    alike: dict[tuple[int, int, Hashable], list[Item]] = {}
    turns: dict[int, int] = {}
    for item, size in items:
        turn = turns[item.tensor] = turns.get(item.tensor, -1) + 1
        forms = tuple((name, view.shape, view.dtype, view.device) for name, view in item.views.items())
        alike.setdefault((turn, size, (item.form, forms)), []).append(item)
    return [
        Batch(group[part], device)
        for (_, size, _), group in sorted(alike.items(), key=lambda each: each[0][0])
        for part in stretches(len(group), most // size)
    ]
