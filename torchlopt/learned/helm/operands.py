"""A batch of pieces as the `Operands` of tiles.py, stepped in place."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchlopt import _rounding
from torchlopt.learned.helm import momentum
from torchlopt.learned.helm.batches import Batch
from torchlopt.learned.helm.factors import ROOTS
from torchlopt.learned.helm.geometry import Geometry
from torchlopt.learned.helm.pieces import Piece
from torchlopt.learned.helm.shards import Shard


class Form(NamedTuple):
    """What the pieces of a batch have in common.

    Attributes:
        own: Their rows that this rank holds, from and to.
        is_first: They are their tensors' first on this rank, and so let the right factor's past decay.
    """

    geometry: Geometry
    dtype: torch.dtype
    own: tuple[int, int]
    counts: bool
    is_first: bool


class Step(NamedTuple):
    """What all batches share at one step.

    Attributes:
        tensors: Each "param" and "grad", shaped as its shard.
        taken: On a device, whether the step is. With None it is known to be.
    """

    shards: list[Shard]
    rank: int
    tensors: dict[str, list[Tensor]]
    steps_taken: Tensor
    momentum_seed: Tensor
    taken: Tensor | None = None


class BatchOperands:
    """What `read` gives of a batch of one piece may be a view, so that `write` has nothing to copy."""

    def __init__(self, batch: Batch, step: Step) -> None:
        self.batch, self.geometry, self.own, self._step = batch, batch.form.geometry, slice(*batch.form.own), step
        self._pieces: list[Piece] = [item.source for item in batch.items]

    def read(self, name: str, columns: int | None = None) -> Tensor:
        batch, entries = self.batch, self._pieces[0].state
        if name in ("left", "right"):
            return batch.read(name, ROOTS)
        # A piece that straddles shards, or is listed, has a copy of its gradient among its state.
        if name in entries:
            views = [piece.state[name] for piece in self._pieces]
        else:
            views = [self._step.tensors[name][piece.tensor][piece.where] for piece in self._pieces]
        values = batch.stack(views if columns is None else [view[..., :columns] for view in views])
        if name == "momentum" and "momentum_scales" in entries:
            return momentum.unpack(values, batch.read("momentum_scales"), self.geometry)
        return values

    def scaled_grad(self, scale: Tensor) -> Tensor:
        grad = self.read("grad")
        grad = grad * scale if len(self._pieces) == 1 else grad.mul_(scale)
        # A refused step has a scale of 0.
        return grad if self._step.taken is None else grad.nan_to_num_()

    def write(self, name: str, value: Tensor) -> None:
        if name != "momentum" or not self.geometry.packing.momentum_dtype:
            self.batch.write(name, value)
            return
        for entry, packed in momentum.pack(value, self._draws(self._step.momentum_seed), self.geometry).items():
            if self._step.taken is not None and self.geometry.packing.momentum_dtype is torch.int8:
                # Packing anew what is unchanged may not give the same bits.
                old = torch.cat([piece.state[entry] for piece in self._pieces], -3)
                packed = torch.where(self.batch.here(self._step.taken), packed, old)
            self.batch.write(entry, packed)

    def spare(self, tensor: Tensor) -> Tensor:
        return tensor

    def write_params(self, values: Tensor) -> None:
        """With a sparse gradient, the listed rows of the state go back too."""
        params, first, dtype = self._step.tensors["param"], self._pieces[0], self.batch.form.dtype
        if dtype.itemsize <= 2:
            values = _rounding.round_with_draws(values, dtype, self._draws(self._step.steps_taken))
        if isinstance(first.where[1], slice):
            targets = [params[piece.tensor][piece.where] for piece in self._pieces]
            torch._foreach_copy_(targets, values[:, self.own].chunk(len(targets)))
            return
        params[first.tensor][first.where] = values
        for name in ("trace", "row_squares"):
            self._step.shards[first.tensor].state[name][first.where] = first.state[name]

    def _draws(self, seed: Tensor) -> Tensor:
        if "first_places" not in self.batch.cache:
            self.batch.cache["first_places"] = (torch.cat(list(map(self._first_places, self._pieces))) & 0xFFFF).int()
        columns = torch.arange(self.geometry.columns, dtype=torch.int32, device=self.batch.like.device)
        return _rounding.draws(self.batch.cache["first_places"][..., None] + columns, seed)

    def _first_places(self, piece: Piece) -> Tensor:
        """Of each of its rows in its whole tensor."""
        shard, (some, down), like = self._step.shards[piece.tensor], piece.where, self.batch.like
        if isinstance(down, slice):
            down = torch.arange(like.shape[1], device=like.device) + (down.start - self.own.start)
        rows = torch.arange(some.start, some.stop, device=like.device)[:, None] * shard.shape[1] + down
        return (shard.cuts[self._step.rank] + rows) * shard.shape[2]
