"""The batches of a training run, in an order that a checkpoint can come back to."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from torchlopt._random import stream
from torchlopt._tree import tree_index, tree_leaves
from torchlopt.tasks.data.batches import DatasetBatches, Split, TensorBatches, draw_batches
from torchlopt.tasks.tables import fixed_shuffle

# Batches are drawn many at a time, up to these limits, since one small draw costs a tenth of a small step.
_CHUNK_BYTES, _CHUNK_BATCHES = 2**20, 64


class RandomBatches:
    """Drawn with replacement, from the stream that has these labels."""

    def __init__(self, split: Split, device: torch.device, *labels: int | str) -> None:
        self._split, self._device, self._key = split, device, stream(*labels, device=device)
        self._draw(1)

    def __iter__(self) -> "RandomBatches":
        return self

    def __next__(self) -> Any:
        if self._taken == len(self._chunk):
            size = sum(leaf.nbytes for leaf in tree_leaves(self._chunk[0]))
            self._draw(max(1, min(_CHUNK_BATCHES, _CHUNK_BYTES // size)))
        self._taken += 1
        return self._chunk[self._taken - 1]

    def state_dict(self) -> dict[str, Any]:
        """Where it stands."""
        return {"key": self._before, "count": len(self._chunk), "taken": self._taken}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from there."""
        self._key.set_state(state["key"])
        self._draw(state["count"])
        self._taken = state["taken"]

    def _draw(self, count: int) -> None:
        self._before, self._taken = self._key.get_state(), 0
        chunk = draw_batches(self._split, self._key, count, self._device)
        is_flat = not isinstance(chunk, dict) and all(isinstance(part, Tensor) for part in chunk)
        self._chunk = list(zip(*chunk, strict=True)) if is_flat else [tree_index(chunk, i) for i in range(count)]


class ShuffledBatches:
    """Passes over the rows, each in a new order. The ranks take turns along it, so no row comes twice in a pass."""

    def __init__(self, split: Split, device: torch.device, seed: int, rank: int, ranks: int) -> None:
        if not isinstance(split, TensorBatches | DatasetBatches):
            raise ValueError("shuffle=true needs tensors or a Dataset, and this task draws its own batches.")
        self._split, self._device, self._seed, self._ranks = split, device, seed, ranks
        self._number, self._pass, self._order = rank, -1, torch.empty(0)

    def __iter__(self) -> "ShuffledBatches":
        return self

    def __next__(self) -> Any:
        split, parts = self._split, []
        position, end = self._number * split.batch_size, (self._number + 1) * split.batch_size
        while position < end:
            number, offset = divmod(position, len(split))
            if number != self._pass:
                order = torch.randperm(len(split), generator=stream(self._seed, "pass", number))
                # On the device, so that a step sends nothing there.
                self._pass, self._order = number, order.to(self._device) if isinstance(split, TensorBatches) else order
            parts.append(self._order[offset : offset + end - position])
            position += len(parts[-1])
        batch = split.take(torch.cat(parts), self._device, stream(self._seed, "augment", self._number))
        self._number += self._ranks
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Where it stands."""
        return {"number": self._number}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from there."""
        self._number = state["number"]


def epochs_in(split: Split, batches: int) -> float:
    """How often this many batches pass over the data."""
    return batches * epochs_per_batch(split) or 1.0


def epochs_per_batch(split: Split) -> float:
    """A split that draws its own batches is taken never to repeat."""
    if not isinstance(split, TensorBatches | DatasetBatches):
        return 0.0
    epochs = split.batch_size / len(split)
    if isinstance(split, TensorBatches) and (inputs := tree_leaves(split.tensors)[0]).stride() == (1, 1):
        # The windows of a text overlap, so one pass over them sees each token many times.
        return epochs * inputs.shape[1]
    return epochs


def each_row_once(split: Any, batches: int, device: torch.device) -> Iterator[Any]:
    """At most this many batches, of rows in a fixed shuffle. A split that has no rows draws its own."""
    if not isinstance(split, TensorBatches | DatasetBatches):
        return itertools.islice(RandomBatches(split, device, "once"), batches)
    rows = fixed_shuffle(len(split))[: batches * split.batch_size]
    return (split.take(part, device, Generator()) for part in rows.split(split.batch_size))
