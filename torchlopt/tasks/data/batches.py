"""Batches as functions of a generator. No iterator holds a position that a checkpoint would miss."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Generator, Tensor
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from torchlopt._checks import check_count
from torchlopt._random import drawing_from
from torchlopt._tree import Tree, tree_leaves, tree_map, tree_stack

Split: TypeAlias = Callable[[Generator], Tree]


class Datasets(NamedTuple):
    """A task's splits. Each is a function from a generator to a batch, or None."""

    train: Split
    inner_valid: Split | None = None
    outer_valid: Split | None = None
    test: Split | None = None

    def split(self, name: str) -> Split:
        """The split called `name`."""
        if (found := self._asdict().get(name)) is None:
            present = [key for key, value in self._asdict().items() if value is not None]
            raise ValueError(
                f"The task has no split {name!r}; it has {present}. Use one of those, or give it that data."
            )
        return found


class TensorBatches:
    """Rows of tensors, drawn with replacement. They are copied to a device once, and stay there."""

    def __init__(self, tensors: Tree, batch_size: int) -> None:
        lengths = [len(leaf) if isinstance(leaf, Tensor) and leaf.ndim else None for leaf in tree_leaves(tensors)]
        if len(set(lengths)) != 1 or not lengths[0]:
            raise ValueError(
                f"The data must be tensors with the same number of rows, at least one; got {lengths} rows."
            )
        self.tensors, self.batch_size, self._rows = tree_map(Tensor.detach, tensors), batch_size, lengths[0]
        self._home = tree_leaves(tensors)[0].device
        self._copies: dict[torch.device, Tree] = {}

    def __len__(self) -> int:
        return self._rows

    def __call__(self, key: Generator) -> Tree:
        return self.draw(key, (), self._home)

    def draw(self, key: Generator, shape: tuple[int, ...], device: torch.device) -> Tree:
        """Independent batches along leading axes of `shape`."""
        return self.take(self.draw_rows(key, shape), device, key)

    def take(self, rows: Tensor, device: torch.device, key: Generator) -> Tree:
        """The batch of these rows."""
        rows = rows.to(device)
        return tree_map(lambda leaf: leaf.index_select(0, rows.flatten()).unflatten(0, rows.shape), self.on(device))

    def draw_rows(self, key: Generator, shape: tuple[int, ...]) -> Tensor:
        """The row numbers of such batches."""
        return torch.randint(self._rows, (*shape, self.batch_size), generator=key, device=key.device)

    def on(self, device: torch.device) -> Tree:
        """The tensors, on `device`."""
        if device not in self._copies:
            self._copies[device] = tree_map(lambda leaf: leaf.to(device), self.tensors)
        return self._copies[device]


class DatasetBatches:
    """Items of an indexable `Dataset`, drawn with replacement and collated."""

    def __init__(self, dataset: Any, batch_size: int) -> None:
        if (
            isinstance(dataset, IterableDataset)
            or not hasattr(dataset, "__len__")
            or not hasattr(dataset, "__getitem__")
        ):
            raise TypeError(
                f"The data must be tensors (x, y) or a Dataset with a length and an index, "
                f"got {type(dataset).__name__}. "
                "For a DataLoader, pass its .dataset."
            )
        if len(dataset) == 0:
            raise ValueError("The Dataset is empty.")
        self.dataset, self.batch_size = dataset, batch_size

    def __len__(self) -> int:
        return len(self.dataset)

    def __call__(self, key: Generator) -> Tree:
        *rows, seed = torch.randint(2**62, (self.batch_size + 1,), generator=key, device=key.device).tolist()
        return self._collate([row % len(self) for row in rows], Generator().manual_seed(seed))

    def take(self, rows: Tensor, device: torch.device, key: Generator) -> Tree:
        """The batch of these rows, with any augmentation drawn from `key`."""
        return tree_map(lambda leaf: leaf.to(device), self._collate(rows.tolist(), key))

    def _collate(self, rows: list[int], key: Generator) -> Tree:
        # Augmentation inside __getitem__ draws from the CPU's global generator.
        with drawing_from(key):
            return default_collate([_plain(self.dataset[row]) for row in rows])


def batches_of(data: Any, batch_size: int) -> Split:
    """The split that draws from a tuple or a dict of tensors or arrays, or from a `Dataset`."""
    check_count("batch_size", batch_size)
    if type(data) is TensorDataset:
        data = data.tensors
    # A dict with numbers as its keys is a Dataset.
    if isinstance(data, Mapping) and all(isinstance(name, str) for name in data):
        return TensorBatches(_columns(data), batch_size)
    if isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], tuple | list):
        parts = (_columns(part) if _is_foreign_dict(part) else part for part in data)
        return TensorBatches(tree_map(torch.as_tensor, tuple(parts)), batch_size)
    if isinstance(data, Tensor) or (isinstance(data, tuple) and all(isinstance(part, Tensor) for part in data)):
        raise TypeError("The data must be a pair (x, y). For a task with no targets, pass (x, x).")
    return DatasetBatches(data, batch_size)


def _is_foreign_dict(value: Any) -> bool:
    """Such as a tokenizer's output, which pytrees do not open."""
    return isinstance(value, Mapping) and not isinstance(value, dict)


def _plain(item: Any) -> Any:
    """A dict's lists of numbers become tensors. Collated as they are, they would be transposed."""
    return _columns(item) if isinstance(item, Mapping) else item


def _columns(data: Mapping[str, Any]) -> dict[str, Tensor]:
    columns = {}
    for name, values in data.items():
        try:
            columns[name] = torch.as_tensor(values)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"The data's {name!r} is not an array of numbers ({error}). Pad it to one length, or leave it out."
            ) from None
    return columns


def draw_batches(split: Split, key: Generator, count: int, device: torch.device) -> Tree:
    """`count` independent batches along a new first axis, on `device`."""
    if isinstance(split, TensorBatches):
        return split.draw(key, (count,), device)
    return tree_map(lambda leaf: leaf.to(device), tree_stack([split(key) for _ in range(count)]))
