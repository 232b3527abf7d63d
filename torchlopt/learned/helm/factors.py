"""When the factors are updated, and the batched path's renewal of their inverse roots."""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from torchlopt import _cuda_graph, _internals
from torchlopt.learned.helm import controller, whitening
from torchlopt.learned.helm.batches import Batch, Item, batches_of
from torchlopt.learned.helm.pieces import Piece, stretches
from torchlopt.learned.helm.records import Controls, Signals
from torchlopt.learned.helm.shards import Shard

MOMENTS, ROOTS = range(2)


class Timetable:
    """Which tensors' factors are due. Where reading the controls would stall a device, the host counts the steps.

    It cannot know of a skipped step, so after one the factors are due a step sooner than on the other paths.
    """

    def __init__(self, signals: list[Tensor], device: torch.device) -> None:
        self._signals, self._device = signals, device
        self._ages: tuple[Tensor, Tensor] | None = None
        self._version = -1

    def ages(self) -> Tensor:
        """Those that the controller is to time the factors by. It waits for the device only after a load."""
        if not counts_on_the_host(self._device):
            self._ages = None
            return self._true_ages()
        if self._ages is None or self._version != _internals.version_of(self._signals[0]):
            ages = self._true_ages()
            self._ages = torch.zeros(len(ages), device="cpu") if ages.is_meta else ages.to("cpu", copy=True), ages
        return self._ages[1]

    def due(self, controls: Controls) -> list[list[bool]]:
        """For each tensor, whether its factors may take in this gradient, and whether their roots may be renewed."""
        if self._ages is not None:
            return torch.stack(controller.are_factors_due(self._ages[0])).tolist()
        if _cuda_graph.may_read(self._device):
            return (torch.stack([controls.factors_rate, controls.refreshes_roots]) > 0).tolist()
        # A graph's replays cannot branch.
        return [[True] * len(self._signals)] * 2

    def advance(self) -> None:
        """Call it once the step has written the signals."""
        self._version = _internals.version_of(self._signals[0])
        for ages in self._ages or ():
            ages.add_(1)

    def _true_ages(self) -> Tensor:
        return Signals(*torch.stack([row.to(self._device) for row in self._signals]).unbind(1)).age


def counts_on_the_host(device: torch.device) -> bool:
    return device.type != "cpu" and not (_cuda_graph.is_capturing(device) or _internals.is_under_make_fx())


class Roots:
    """All factors, in batches.

    Attributes:
        shared: The tensors whose right factor the ranks add up. Their matrices come first, alike on every rank.
        first_matrices: For each tensor, the place of its first matrix on this rank.
    """

    def __init__(self, shards: list[Shard], pieces: list[Piece], most: int, device: torch.device) -> None:
        self.shared = [number for number, shard in enumerate(shards) if shard.is_shared]
        order = sorted(range(len(shards)), key=lambda number: not shards[number].is_shared)
        *starts, self._matrices = accumulate((shards[number].shape[0] for number in order), initial=0)
        self.first_matrices = dict(zip(order, starts, strict=True))
        self._batches = batches_of(self._items(shards, pieces, most), most, device)

    def traces(self, is_due: list[bool], like: Tensor) -> Tensor:
        """This rank's part of the traces of each matrix's left and right factor."""
        traces = like.new_zeros(self._matrices, 2)
        for batch in due_batches(self._batches, is_due):
            side, *_, counts = batch.form
            if counts:
                traces[:, side].index_add_(0, batch.matrices, whitening.traces(batch.read("factor", MOMENTS)).to(like))
        return traces

    def renew(self, is_due: list[bool], traces: Tensor, controls: Controls) -> None:
        table = torch.stack([controls.damping, controls.refreshes_roots], 1)
        for batch in due_batches(self._batches, is_due):
            (side, length, tile, _), (damping, refreshes) = batch.form, batch.columns(table)
            mean_eigenvalues = batch.here(traces[batch.matrices, side]) / length
            roots = whitening.inverse_roots(batch.read("factor", MOMENTS), mean_eigenvalues, damping.flatten(), tile)
            batch.write("factor", torch.where(refreshes > 0, roots, batch.read("factor", ROOTS)), ROOTS)

    def _items(self, shards: list[Shard], pieces: list[Piece], most: int) -> Iterator[tuple[Item, int]]:
        for piece in (piece for piece in pieces if "left" in piece.state):
            first, left = self.first_matrices[piece.tensor] + piece.where[0].start, piece.state["left"]
            geometry = shards[piece.tensor].geometry
            form = 0, geometry.rows, geometry.block, piece.counts
            yield Item(piece.tensor, {"factor": left}, first, form), left[0].numel()
        for number, shard in enumerate(shards):
            columns, block = shard.geometry.columns, shard.geometry.block
            for some in stretches(shard.shape[0] if "right" in shard.state else 0, most // (columns * block)):
                for band in stretches(columns, most // block, block):
                    right, first = shard.state["right"][:, some, band], self.first_matrices[number] + some.start
                    yield Item(number, {"factor": right}, first, (1, columns, block, True)), right[0].numel()


def due_batches(batches: list[Batch], is_due: list[bool]) -> Iterator[Batch]:
    return (batch for batch in batches if any(is_due[item.tensor] for item in batch.items))
