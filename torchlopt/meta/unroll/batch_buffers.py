"""The batches of some steps, drawn ahead into memory that stays where it is."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from torchlopt._random import stream
from torchlopt._replay import NotReplayableError
from torchlopt._tree import tree_flatten
from torchlopt.meta.unroll.slots import same_forms
from torchlopt.tasks.data.batches import Split, TensorBatches, draw_batches

# A buffer holds this many steps, or fewer if they would take more than this many bytes.
MOST_STEPS, _MOST_BYTES = 64, 2**25


def batch_stream(seed: int, purpose: str, device: torch.device) -> Generator:
    """What the step that has `seed` draws its batches from."""
    return stream(seed, "batch", purpose, device=device)


class BatchBuffer:
    """One split's batches for `slots` slots. Of tensors it holds only row numbers, and a step gathers the rows.

    Attributes:
        tensors: What `batch` must be handed.
        capacity: The steps that it holds.
        is_regular: All batches are sure to have one shape. If not, Python may take over, and must give the same bits.
    """

    def __init__(self, split: Split | None, purpose: str, slots: int, device: torch.device, seed: int) -> None:
        self._split, self._purpose, self._slots, self._device = split, purpose, slots, device
        self.is_regular = isinstance(split, TensorBatches)
        tables: list[Tensor] = []
        if isinstance(split, TensorBatches):
            tables, self._spec = tree_flatten(split.on(device))
            sample = [torch.zeros(slots, split.batch_size, dtype=torch.int64, device=device)]
        else:
            sample, self._spec = tree_flatten(() if split is None else self._draw(seed))
        self.capacity = max(1, min(MOST_STEPS, _MOST_BYTES // max(1, sum(leaf.nbytes for leaf in sample))))
        self._buffers = [leaf.expand(self.capacity, *leaf.shape).clone() for leaf in sample]
        self.tensors = [*self._buffers, *tables]

    def fill(self, step: int, seed: int) -> None:
        """Draw the batches of the step that has `seed`."""
        if isinstance(self._split, TensorBatches):
            key = batch_stream(seed, self._purpose, self._device)
            self._buffers[0][step] = self._split.draw_rows(key, (self._slots,))
        elif self._split is not None:
            leaves, spec = tree_flatten(self._draw(seed))
            if spec != self._spec or not same_forms(leaves, [buffer[0] for buffer in self._buffers]):
                raise NotReplayableError("its batches differ in shape. Pad them to one length")
            for buffer, leaf in zip(self._buffers, leaves, strict=True):
                buffer[step] = leaf

    def batch(self, tensors: Sequence[Tensor], cursor: Tensor) -> Any:
        """The batches of the step at `cursor`, a tensor of one element."""
        if self._split is None:
            return None
        leaves = [buffer.index_select(0, cursor)[0] for buffer in tensors[: len(self._buffers)]]
        if isinstance(self._split, TensorBatches):
            rows = leaves[0]
            leaves = [table.index_select(0, rows.flatten()).unflatten(0, rows.shape) for table in tensors[1:]]
        return self._spec.unflatten(leaves)

    def _draw(self, seed: int) -> Any:
        assert self._split is not None
        return draw_batches(self._split, batch_stream(seed, self._purpose, self._device), self._slots, self._device)
