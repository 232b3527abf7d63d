"""`GradientStep`: the step of `Preconditioner`, which multiplies every block by its inverse."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchlopt import _cuda_graph
from torchlopt._precision import tf32_products, working_dtype
from torchlopt.kfac.blocks.base import Block, Tensors, diagonals
from torchlopt.kfac.blocks.piecewise import PiecewiseKronecker
from torchlopt.kfac.capture.layers import Layer
from torchlopt.kfac.curvature.averages import traces
from torchlopt.kfac.methods.base import Groups
from torchlopt.kfac.methods.normalized import damping as damped
from torchlopt.kfac.methods.normalized.buckets import Bucket, alike, blocks_by_form, place_of
from torchlopt.kfac.methods.normalized.step import NormalizedStep
from torchlopt.kfac.parameters import write_gradients_
from torchlopt.learned.guard import all_finite
from torchlopt.optim.state import Entries
from torchlopt.transform.chunks import readable_as

# A diagonal side of a matrix gets this many times the damping, which keeps a table's rare rows from the largest steps.
DIAGONAL_DAMPING = 10.0
# Elements. A bucket's products need a temporary of its size, which a CPU should keep in its cache.
_BUCKET, _CPU_BUCKET = 2**25, 2**19
_TINY_INPUT = 1e-10


class GradientStep(NormalizedStep):
    """Each layer's result lowers the loss as much as its gradient would, to first order."""

    _buckets: list["InverseBucket"]

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        params, forms = self._curvature.params, blocks_by_form(self._curvature, self._group_of)
        # In this order, the gradients of like layers form stacks with no copy.
        by_slot = (zip(*(block.layer.slots for block in blocks.values()), strict=True) for blocks in forms)
        order = [slot.key for own in by_slot for slots in own for slot in slots]
        self._vectors: list[Tensor] = []
        self._sources: Tensors = {}
        self._targets: Tensors = {}
        for keys in alike({key: place_of(params[key]) for key in (*order, *params)}).values():
            sizes, first = [params[key].numel() for key in keys], params[keys[0]]
            self._vectors.append(pair := first.new_zeros(2, sum(sizes), dtype=working_dtype(first)))
            for views, vector in zip((self._sources, self._targets), pair, strict=True):
                views.update(
                    (key, part.view(params[key].shape)) for key, part in zip(keys, vector.split(sizes), strict=True)
                )
        rows = (row for blocks in forms for row in _rows(blocks, self._sources))
        self._buckets = [InverseBucket(row, self.state.own, self._sources, self._targets) for row in rows]
        self._shares = damped.shares_of_work([each.inversion_cost for each in self._buckets for _ in each.blocks])
        self._note_addresses()

    def _invert_(self, due: list[bool], groups: Groups) -> list[Tensor]:
        turns, succeeded = iter(due), []
        for bucket in self._buckets:
            # Each of the two factors takes its root.
            damping = float(groups[self._group_of[bucket.blocks[0].layer.lead.key]]["damping"]) ** 0.5
            own = list(itertools.islice(turns, len(bucket.blocks)))
            succeeded += bucket.refresh_inverses_(own, damping, self.state.shared["terms"])
        return succeeded

    def _apply_(self, grads: Tensors, groups: Groups) -> Tensor | bool:
        if idle := [source for key, source in self._sources.items() if key not in grads]:
            torch._foreach_zero_(idle)
        torch._foreach_copy_(
            [self._sources[key] for key in grads], [readable_as(each, None) for each in grads.values()]
        )
        is_finite = all_finite([sources for sources, _ in self._vectors])
        with tf32_products(self.device):
            for bucket in self._buckets:
                bucket.precondition_()
        for sources, targets in self._vectors:
            # The inverses spread the result to entries whose gradient is masked.
            torch.where(
                _cuda_graph.to_device(is_finite, sources.device) & (sources != 0), targets, sources, out=targets
            )
        write_gradients_([self._curvature.params[key] for key in grads], [self._targets[key] for key in grads])
        return is_finite


class InverseBucket(Bucket):
    """`sources` and `targets` are shaped like the parameters. In both, each slot lies right behind the last layer's."""

    def __init__(
        self, blocks: Mapping[int, Block], own: Mapping[str, Entries], sources: Tensors, targets: Tensors
    ) -> None:
        super().__init__(blocks, own)
        self._layer = layer = self.blocks[0].layer
        self._sources, self._targets = (
            [
                _stretched(slot.of(side[slot.key]), len(blocks)).view(-1, *shape[1:])
                for slot, shape in zip(layer.slots, layer.part_shapes(), strict=True)
            ]
            for side in (sources, targets)
        )
        self._sides = self._bind_sides()
        self._diagonals = () if self._sides else layer.split(self._stacks["D_inverse"].flatten(0, 1))

    @property
    def inversion_cost(self) -> int:
        """Of one layer, in multiplications."""
        factors = {name: self._stacks[name][0] for name in self._averaged}
        return sum(each.numel() * (each.shape[-1] if self._is_matrix(name) else 1) for name, each in factors.items())

    def refresh_inverses_(self, due: Sequence[bool], damping: float, terms: Tensor) -> list[Tensor]:
        """A batch's loss has that many `terms`, each of which gave G one sample."""

        def kind(place: int) -> Any:
            is_new = not self._entry(place, "ready")
            return self._entry(place, "stale") and (due[place] or is_new) and (self._entry(place, "weight"),)

        # Until the loss's curvature reaches a layer, it keeps its gradient.
        for _, run in self._runs(lambda place: not self._entry(place, "ready")):
            for name in self._averaged:
                diagonals(name, self._stacks[f"{name}_inverse"][run], stacked=True).fill_(1)
        succeeded: list[Tensor] = []
        for (weight,), run in self._runs(kind):
            succeeded += [self._invert_(name, run, damping, weight * terms) for name in self._averaged]
            for place in range(run.start, run.stop):
                self._set_entries(place, ready=True, stale=False)
        return succeeded

    def precondition_(self) -> None:
        """Write the inverse times the sources to the targets, to lower the loss as the sources would."""
        self._multiply_()
        sources, targets = (
            [part.view(len(self.blocks), -1) for part in side] for side in (self._sources, self._targets)
        )
        plain, found = (
            torch.stack(list(map(torch.linalg.vecdot, sources, side))).sum(0) for side in (sources, targets)
        )
        rates = (plain / found).nan_to_num_(0, 0, 0)[:, None]
        for target in targets:
            target.mul_(rates)

    def _multiply_(self) -> None:
        sources, targets = self._sources, self._targets
        if self._sides is None:
            for source, inverse, target in zip(sources, self._diagonals, targets, strict=True):
                torch.mul(source, inverse, out=target)
            return
        left, right = self._sides
        halfway = targets[0] if left.ndim == 2 else torch.empty_like(targets[0])
        _right_product(sources[0], right, halfway)
        _left_product(left, halfway, targets[0])
        if len(sources) > 1 and self._layer.transposed:
            _right_product(sources[1], right, targets[1])
        elif len(sources) > 1:
            _left_product(left, sources[1], targets[1])

    def _bind_sides(self) -> tuple[Tensor, list[Tensor]] | None:
        """The inverses on the left as one stack, and those on the right as a stack for each piece."""
        if not isinstance(block := self.blocks[0], PiecewiseKronecker):
            return None
        names = self._layer.sides
        left, right = (self._stacks[f"{name}_inverse"].flatten(0, 1) for name in names)
        return left, list(right.unflatten(0, (-1, block.pieces[names[1]])).unbind(1))

    def _invert_(self, name: str, run: slice, damping: float, samples: Tensor) -> Tensor:
        factor, inverse = self._stacks[name][run], self._stacks[f"{name}_inverse"][run].flatten(1)
        entries = factor[0].numel() // (factor.shape[-1] if self._is_matrix(name) else 1)
        mean = traces(name, factor).view(-1, 1) / entries
        mean = mean.clamp_min(_TINY_INPUT if name == "A" else torch.finfo(mean.dtype).tiny)
        unit = factor.flatten(1) / mean
        if self._is_matrix(name):
            pieces, samples = unit.view(-1, *factor.shape[-2:]), _cuda_graph.to_device(samples, unit.device, unit.dtype)
            found = damped.damped_inverses(pieces, name, damping, samples, float(entries <= damped.FEW_INPUTS)).reshape(
                unit.shape
            )
        else:
            found = unit.add_(
                damped.shift_for(factor, damping) * (DIAGONAL_DAMPING if name != "D" else 1)
            ).reciprocal_()
        succeeded = found.sum(1, keepdim=True).isfinite()
        # A's inverse keeps its scale, which weighs the weights against the bias.
        torch.where(succeeded, found / mean if name == "A" else found, inverse, out=inverse)
        return succeeded

    def _is_matrix(self, name: str) -> bool:
        return name != "D" and self._stacks[name].ndim == 4


def _rows(blocks: Mapping[int, Block], places: Tensors) -> list[dict[int, Block]]:
    """Blocks of one form, in runs that can be a bucket."""
    layers = [block.layer for block in blocks.values()]
    most = (_CPU_BUCKET if places[layers[0].lead.key].is_cpu else _BUCKET) // math.prod(layers[0].shape)
    rows: list[dict[int, Block]] = []
    for before, (number, block) in zip([None, *layers], blocks.items(), strict=False):
        if before is None or len(rows[-1]) >= most or not _lie_in_a_row(before, block.layer, places):
            rows.append({})
        rows[-1][number] = block
    return rows


def _lie_in_a_row(first: Layer, second: Layer, places: Tensors) -> bool:
    """Whether in `places`, which are shaped like the parameters, each slot of `second` follows that of `first`."""
    pairs = ([slot.of(places[slot.key]) for slot in slots] for slots in zip(first.slots, second.slots, strict=True))
    return all(x._base is y._base and x.storage_offset() + x.numel() == y.storage_offset() for x, y in pairs)


def _stretched(first: Tensor, count: int) -> Tensor:
    return first.as_strided((count * first.numel(),), (1,))


def _left_product(factor: Tensor, matrices: Tensor, out: Tensor) -> None:
    if factor.ndim == 2:
        torch.mul(matrices, factor.unsqueeze(2), out=out)
    elif len(factor) == len(matrices):
        torch.bmm(factor, matrices, out=out)
    else:
        torch.bmm(factor, matrices.view(*factor.shape[:2], -1), out=out.view(*factor.shape[:2], -1))


def _right_product(matrices: Tensor, pieces: list[Tensor], out: Tensor) -> None:
    if pieces[0].ndim == 2:
        torch.mul(matrices, pieces[0].unsqueeze(1), out=out)
    elif len(pieces) == 1:
        torch.bmm(matrices, pieces[0], out=out)
    else:
        # No one stride leads through both the layers and the pieces.
        width = pieces[0].shape[-1]
        for piece, columns, product in zip(pieces, matrices.split(width, 2), out.split(width, 2), strict=True):
            torch.bmm(columns, piece, out=product)
