"""K-FAC's inverse factors, laid where Helm's kernels read the inverse roots of their own."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlopt import _cuda_graph
from torchlopt.kfac.blocks.base import Block
from torchlopt.kfac.blocks.piecewise import PiecewiseKronecker
from torchlopt.kfac.methods.normalized import damping as damped
from torchlopt.kfac.methods.normalized.buckets import alike, place_of
from torchlopt.learned.helm.geometry import Geometry, Kind
from torchlopt.optim.state import Entries

# The natural gradient of a rare input would take up the whole of a step whose size is fixed.
RELIEF = 0.5


class Damping(NamedTuple):
    """A param group's. If the step `is_limited` by AdamW's rate, small inputs get all of it, lest they use that up."""

    share: float
    is_limited: bool


class Matrix:
    """One parameter whose `blocks` fit Helm's view of it. `entries` is its state, whose tensors must stay put.

    Helm cuts a factor at other places than K-FAC does, and has one right factor for all the layers in a matrix.
    So the pieces are added up in Helm's moments, and inverted from there.

    Attributes:
        sides: "A" or "G", with stacks of equal blocks of that factor, and of their inverses.
    """

    def __init__(self, blocks: Sequence[Block], entries: Entries) -> None:
        self._entries, self._prefixes = entries, [block.layer.lead.prefix for block in blocks]
        self.sides: list[tuple[str, Tensor, Tensor]] = []
        self.moments: list[Tensor] = []
        # For each layer, pairs of a part of Helm's moments and of K-FAC's factor.
        self.parts: list[list[tuple[Tensor, Tensor]]] = [[] for _ in blocks]
        for side, name in zip(("left", "right"), blocks[0].layer.sides, strict=True):
            if (stored := entries.get(f"tensors/{side}")) is None:
                continue
            self.moments.append(stored[0])
            self.sides += [
                (name, moments, inverses) for moments, inverses in zip(*map(_stacks_of_blocks, stored), strict=True)
            ]
            for place, (prefix, parts) in enumerate(zip(self._prefixes, self.parts, strict=True)):
                factor, is_stack = entries[prefix + name], len(stored[0]) > 1
                start = 0 if is_stack or side == "right" else place * stored.shape[2] // len(blocks)
                parts += _overlaps(stored[0, place * is_stack], factor, start)
        _, rows, columns = blocks[0].layer.part_shapes()[0]
        self.has_few_inputs = (rows if blocks[0].layer.transposed else columns) <= damped.FEW_INPUTS

    @staticmethod
    def fits(blocks: Sequence[Block], geometry: Geometry) -> bool:
        """Whether they are Kronecker products of equal size, which make up Helm's matrix or its stack of them."""
        shapes = {block.layer.part_shapes()[0] for block in blocks}
        if (
            geometry.kind < Kind.TALL
            or len(shapes) != 1
            or not all(isinstance(each, PiecewiseKronecker) for each in blocks)
        ):
            return False
        (groups, rows, columns), count = shapes.pop(), len(blocks)
        return groups == 1 and geometry.shape in ((1, count * rows, columns), (count, rows, columns))

    @property
    def inversion_cost(self) -> int:
        """In multiplications."""
        return sum(each.numel() * each.shape[-1] for each in self.moments)

    @property
    def batches(self) -> float:
        """How many are in its averages."""
        return max(self._flags("weight"))

    def needs_inverses(self, is_due: bool) -> bool:
        """A layer that has had none does not wait for its turn."""
        return any(
            stale and (is_due or not ready) for stale, ready in zip(*map(self._flags, ("stale", "ready")), strict=True)
        )

    def note_inverted(self) -> None:
        """Of the layers that have any curvature."""
        for prefix, weight in zip(self._prefixes, self._flags("weight"), strict=True):
            self._entries.update({f"{prefix}ready": bool(weight), f"{prefix}stale": False})

    def _flags(self, name: str) -> list[Any]:
        return [self._entries[prefix + name] for prefix in self._prefixes]


def invert_(matrices: dict[Matrix, Damping], terms: Tensor) -> list[Tensor]:
    """Renew their inverses, and say which succeeded. A batch's loss has so many `terms`, each a sample for G."""
    if not matrices:
        return []
    torch._foreach_zero_([moments for matrix in matrices for moments in matrix.moments])
    # The layers of one matrix add to the same places, and so cannot share a launch.
    for place in range(max(len(matrix.parts) for matrix in matrices)):
        targets, sources = zip(
            *(pair for matrix in matrices for own in matrix.parts[place : place + 1] for pair in own), strict=True
        )
        torch._foreach_add_(targets, sources)
    forms = {
        (moments, inverses): (
            name,
            own.share,
            each.batches,
            RELIEF * (each.has_few_inputs and not own.is_limited),
            moments.shape[-1],
            place_of(moments),
        )
        for each, own in matrices.items()
        for name, moments, inverses in each.sides
    }
    succeeded = []
    for (name, damping, batches, relief, width, place), pairs in alike(forms).items():
        blocks, old = (
            torch.cat([each.reshape(-1, width, width) for each in side]) for side in zip(*pairs, strict=True)
        )
        means = blocks.diagonal(dim1=1, dim2=2).mean(1).clamp_min_(torch.finfo(blocks.dtype).tiny)
        samples = batches * _cuda_graph.to_device(terms, *place)
        new = damped.damped_inverses(blocks.div_(means[:, None, None]), name, damping, samples, relief)
        succeeded.append(new.sum((1, 2), keepdim=True).isfinite())
        parts = torch.where(succeeded[-1], new, old, out=old).split([each.shape[:2].numel() for _, each in pairs])
        targets = tuple(each for _, each in pairs)
        torch._foreach_copy_(targets, [part.view(each.shape) for part, each in zip(parts, targets, strict=True)])
    for matrix in matrices:
        matrix.note_inverted()
    return succeeded


def _stacks_of_blocks(factors: Tensor) -> list[Tensor]:
    """Views of Helm's block-diagonal factors: of the whole blocks, and of any smaller last ones."""
    _, side, width = factors.shape
    whole, rest = factors[:, : side - side % width], factors[:, None, side - side % width :, : side % width]
    return [each for each in (whole.unflatten(1, (-1, width)), rest) if each.numel()]


def _overlaps(rows: Tensor, factor: Tensor, start: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of what one of Helm's factors, stored as its `rows`, has in common with K-FAC's from the row `start` on."""
    width, piece, size = rows.shape[1], factor.shape[-1], factor.shape[:2].numel()
    if factor.ndim == 3 and piece == width and not start % width:
        yield rows[start : start + size], factor.view(size, width)
        return
    cuts = sorted({*range(0, size + 1, piece), *range(-start % width, size, width)})
    for first, last in pairwise(cuts):
        square = rows[start + first : start + last].narrow(1, (start + first) % width, last - first)
        own = slice(first % piece, first % piece + last - first)
        yield (square, factor[first // piece, own, own]) if factor.ndim == 3 else (square.diagonal(), factor[0, own])
