"""The interface between a block and the optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchlopt.kfac.capture.layer_grads import LayerGrads
from torchlopt.kfac.capture.layers import Layer

Shapes: TypeAlias = dict[str, tuple[int, ...]]
Tensors: TypeAlias = dict[str, Tensor]
BlockState: TypeAlias = dict[str, Any]

# Sums over the input's rows have this prefix. They add up over micro-batches, and the probes' sums are averaged.
INPUT = "input/"


class Decomposition(NamedTuple):
    """A stack of symmetric matrices to invert after adding `shift` to their diagonals, or with None to diagonalise.

    The results go to the block's state under the names `into`.
    """

    matrices: Tensor
    shift: Tensor | None
    into: tuple[str, ...]


class Block(ABC):
    """Turns a layer's gradients into sums, sums into statistics, and their moving averages into a preconditioner.

    It holds no tensor, and changes none of the state's.
    """

    _title = ""

    def __init__(self, layer: Layer, name: str, max_factor_size: int, use_exact_inverses: bool) -> None:
        self.layer, self.name = layer, name
        self.max_factor_size, self.use_exact_inverses = max_factor_size, use_exact_inverses

    def init(self, dtype: torch.dtype, device: torch.device) -> BlockState:
        """Empty averages. `weight` is theirs; the cache is `ready` once filled, and `stale` after they move."""
        tensors = {name: torch.zeros(shape, dtype=dtype, device=device) for name, shape in self.state_shapes().items()}
        return {**tensors, "weight": 0.0, "ready": False, "stale": False}

    def describe(self) -> str:
        """The block's entry in a summary."""
        return self._title or type(self).__name__

    @abstractmethod
    def state_shapes(self) -> Shapes:
        """The moving averages and the cache."""

    def sum_shapes(self) -> Shapes:
        """Every sum that a batch can give."""
        return self.state_shapes()

    def measure_inputs(self, grads: LayerGrads, sums: Tensors) -> None:  # noqa: B027
        """Add to `sums` those that are the same for every probe."""

    @abstractmethod
    def measure(self, grads: LayerGrads, sums: Tensors) -> None:
        """Add one probe's to `sums`. Symmetric matrices are whole only after `Sums.complete`."""

    def statistics(self, sums: Tensors) -> Tensors:
        """One batch's new values for the moving averages. It may overwrite `sums`."""
        return sums

    def refresh(self, state: BlockState, damping: float) -> tuple[Tensors, list[Decomposition]]:
        """The new cache: entries that are known, and the decompositions that give the rest."""
        return {}, []

    @abstractmethod
    def precondition(self, state: BlockState, matrices: Tensor, damping: float) -> Tensor:
        """The damped inverse times `matrices`, which have the layer's shape, as a new tensor."""

    @abstractmethod
    def multiply(self, state: BlockState, matrices: Tensor) -> Tensor:
        """The undamped block times `matrices`."""


def diagonals(name: str, entry: Tensor, stacked: bool = False) -> Tensor:
    """A view of the diagonals of a block's entry `name`, which may hold only those. `stacked` is of many layers."""
    return entry.diagonal(dim1=-2, dim2=-1) if entry.ndim == 3 + stacked and name not in ("D", "scales") else entry


def add_into(total: dict[Any, Tensor], more: Mapping[Any, Tensor]) -> None:
    """Add `more` to `total` by name. Its tensors are given away."""
    for name, value in more.items():
        total[name] = total[name].add_(value) if name in total else value
