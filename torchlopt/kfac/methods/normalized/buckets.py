"""`Bucket`: layers of one form, whose state lies in stacks, so that each phase of a step treats them all at once."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchlopt import _cuda_graph
from torchlopt.kfac.blocks.base import Block, Tensors, diagonals
from torchlopt.kfac.blocks.piecewise import PiecewiseKronecker
from torchlopt.kfac.capture.layers import Layer
from torchlopt.kfac.curvature.averages import next_averages, traces
from torchlopt.kfac.curvature.inversion import inverse_or_nan
from torchlopt.kfac.parameters import penalised
from torchlopt.optim.state import Entries

# Weights that start at zero count as having the size of torch's usual start. These stand in for it in a table and in
# a vector, whose size counts as no more than that. A step at the default rate is never bound to less than 1e-4.
SMALLEST_TABLE, VECTOR_SIZE, LEAST_SIZE = 0.1, 0.1, 2e-3
# That start goes by the longer side: by its few inputs, an adapter would take steps that ruin the model. Outputs
# count up to these many, which spares the head over a vocabulary.
MOST_OUTPUTS = 1024
# Weights that have grown under a high gain count as at least this share of their new size. Growth by noise must not
# count, since it would feed on itself.
GROWN_SHARE, _TRAVELLING_GAIN = 0.2, 1.0
# A diagonal side of a matrix gets this many times the damping, which keeps a table's rare rows from the largest steps.
DIAGONAL_DAMPING = 10.0
# A piece of G with as many samples as features gets this much more damping: else the directions that no sample has met
# would get the largest steps.
SHRINKAGE = 3.0
# A layer with this few inputs may read raw features, each in its own unit. One whose mean square is below the next
# share of their mean gets as much less damping, or it would hardly be learned.
FEW_INPUTS, SMALL_INPUT, _LEAST_DAMPED = 64, 0.1, 1e-6
_TINY_INPUT = 1e-10


class Bucket:
    """Takes over the tensors in the `entries` of its blocks' leads, and puts views of its stacks in their place.

    `sources` and `targets` are shaped like the parameters, and `multiply_` reads the one and writes the other. In both,
    each slot of a layer lies right behind the same slot of the layer before.

    Attributes:
        source_rows, target_rows: For each slot, a view with one row for each layer.
    """

    def __init__(
        self,
        blocks: Mapping[int, Block],
        own: Mapping[str, Entries],
        params: Tensors,
        sources: Tensors,
        targets: Tensors,
    ) -> None:
        self.numbers, self.blocks = list(blocks), list(blocks.values())
        self._layer, self._count = self.blocks[0].layer, len(blocks)
        self._leads = [block.layer.lead for block in self.blocks]
        self._entries, self._params = [own[lead.key] for lead in self._leads], params
        self._stacks: Tensors = {}
        for name in self.blocks[0].state_shapes():
            places = list(zip(self._entries, (lead.prefix + name for lead in self._leads), strict=True))
            self._stacks[name] = stack = torch.stack([entries[entry] for entries, entry in places])
            for (entries, entry), view in zip(places, stack.unbind(), strict=True):
                entries[entry] = view
        self._averaged = [name for name in "AGD" if name in self._stacks]
        self._sources, self._targets = (
            [
                _stretched(slot.of(side[slot.key]), self._count).view(-1, *shape[1:])
                for slot, shape in zip(self._layer.slots, self._layer.part_shapes(), strict=True)
            ]
            for side in (sources, targets)
        )
        self.source_rows, self.target_rows = (
            [part.view(self._count, -1) for part in side] for side in (self._sources, self._targets)
        )
        self.mean_curvature, self.weight_sizes = (
            self._stacks[each].view(-1) for each in ("mean_curvature", "weight_size")
        )
        self._sides = self._bind_sides()
        self._diagonals = () if self._sides else self._layer.split(self._stacks["D_inverse"].flatten(0, 1))

    @property
    def device(self) -> torch.device:
        """Where its state is."""
        return self.mean_curvature.device

    @property
    def inversion_cost(self) -> int:
        """Of one layer, in multiplications."""
        factors = {name: self._stacks[name][0] for name in self._averaged}
        return sum(each.numel() * (each.shape[-1] if self._is_matrix(name) else 1) for name, each in factors.items())

    def keep_in_(self, name: str, stack: Tensor) -> None:
        """Move the entry `name` of its layers to the rows of `stack`."""
        self._stacks[name] = stack.copy_(self._stacks[name])
        for place, view in enumerate(stack.unbind()):
            self._set_host(place, **{name: view})

    def unit_norms(self) -> Tensor:
        """For the weights and the bias of each layer, the norm of a step whose RMS is 1."""
        sizes = self.mean_curvature.new_zeros(2, self._count)
        for row, shape in zip(sizes, self._layer.part_shapes(), strict=False):
            row.fill_(math.prod(shape))
        if self._layer.tag == "embedding":
            # Only the rows in use share the step.
            sizes[0] = (self._stacks["A"] > 0).flatten(1).sum(1) * self._layer.shape[2]
        return sizes.sqrt_()

    def update_factors_(self, sums: Mapping[int, Tensors], decay: float, is_robust: bool) -> None:
        """Fold in the `sums` of those layers that have any."""

        def kind(place: int) -> Any:
            return self.numbers[place] in sums and (self._host(place, "weight"),)

        for (before,), run in self._runs(kind):
            weight, places = decay * before + 1, range(self._count)[run]
            found = [self.blocks[place].statistics(sums[self.numbers[place]]) for place in places]
            for name in self._averaged:
                average = self._stacks[name][run]
                # The model may have been converted since an open window of `MultiSteps` measured.
                value = torch.stack([each[name] for each in found]).to(average)
                next_averages(name, average, value, weight, is_robust, in_place=True)
            for place in places:
                self._set_host(place, weight=weight, stale=True)

    def refresh_inverses_(self, due: Sequence[bool], damping: float, terms: Tensor, is_limited: bool) -> list[Tensor]:
        """Invert the layers that are `due`, and any that is new. Returns which succeeded: the others keep theirs.

        A batch's loss has that many `terms`, each of which gave G one sample. If the step `is_limited` by AdamW's
        rate, small inputs keep the full damping: rare ones would use up the limit.
        """

        def kind(place: int) -> Any:
            is_new = not self._host(place, "ready")
            return self._host(place, "stale") and (due[place] or is_new) and (is_new, self._host(place, "weight"))

        for _, run in self._runs(lambda place: not self._host(place, "weight")):
            self._step_without_curvature_(run)
        succeeded: list[Tensor] = []
        for (is_new, weight), run in self._runs(kind):
            for name in self._averaged:
                succeeded += self._invert_(name, run, damping, weight * terms, is_new, is_limited)
            for place in range(self._count)[run]:
                self._set_host(place, ready=True, stale=False)
            has_travelled = self._stacks["log_gain"][run, 0] > _TRAVELLING_GAIN
            if is_new:
                self.weight_sizes[run] = self._present_sizes(run)
            elif not _cuda_graph.may_read(self.device) or has_travelled.any():
                self.weight_sizes[run].clamp_min_(GROWN_SHARE * self._present_sizes(run) * has_travelled)
        return succeeded

    def multiply_(self) -> None:
        """Write the inverse times the sources to the targets."""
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

    def _invert_(
        self, name: str, run: slice, damping: float, samples: Tensor, is_new: bool, is_limited: bool
    ) -> list[Tensor]:
        factor, inverse = self._stacks[name][run], self._stacks[f"{name}_inverse"][run]
        is_matrix = self._is_matrix(name)
        entries = factor[0].numel() // (factor.shape[-1] if is_matrix else 1)
        mean = traces(name, factor).view(-1, 1) / entries
        # A's inverse keeps its scale, which weighs the step of the weights against that of the bias.
        if name == "A":
            mean = mean.clamp_min(_TINY_INPUT)
        else:
            self._stacks["mean_curvature"][run] = mean
        unit = (factor.flatten(1) / mean.clamp_min(torch.finfo(mean.dtype).tiny)).view(factor.shape)
        # Damping below the factor's own rounding errors would be no damping.
        shift: Any = max(math.sqrt(damping), 8 * factor.shape[-1] * torch.finfo(mean.dtype).eps)
        if is_matrix and name == "G":
            shift = shift + SHRINKAGE * factor.shape[-1] / (samples + 1)
        if is_matrix and name == "A" and entries <= FEW_INPUTS and not is_limited:
            squares = unit.diagonal(dim1=2, dim2=3)
            shift = shift * torch.where(squares > 0, (squares / SMALL_INPUT).clamp_(_LEAST_DAMPED, 1), 1)
        succeeded = []
        if is_matrix:
            unit.diagonal(dim1=2, dim2=3).add_(shift)
            found = inverse_or_nan(unit.flatten(0, 1)).reshape(len(factor), -1)
            succeeded.append(found.sum(1, keepdim=True).isfinite())
        else:
            found = unit.flatten(1).add_(shift * (DIAGONAL_DAMPING if name != "D" else 1)).reciprocal_()
        found = found / mean if name == "A" else found
        if is_new and is_matrix:
            inverse.diagonal(dim1=2, dim2=3).fill_(1)
        inverse.flatten(1).copy_(found.where(succeeded[0], inverse.flatten(1)) if is_matrix else found)
        return succeeded

    def _step_without_curvature_(self, run: slice) -> None:
        """Until the loss's curvature reaches these layers, they follow their gradient, as far as their size allows."""
        for name in self._averaged:
            diagonals(name, self._stacks[f"{name}_inverse"][run], stacked=True).fill_(1)
        self.weight_sizes[run] = self.weight_sizes[run].where(self.weight_sizes[run] > 0, self._present_sizes(run))

    def _present_sizes(self, run: slice) -> Tensor:
        return torch.stack([self._weight_size(place) for place in range(self._count)[run]])

    def _weight_size(self, place: int) -> Tensor:
        layer = self.blocks[place].layer
        weights = penalised(layer.lead.of(self._params[layer.lead.key]))
        size = torch.linalg.vector_norm(weights) / math.sqrt(max(weights.numel(), 1))
        if layer.tag == "embedding":
            return size.clamp_min(SMALLEST_TABLE)
        if layer.tag == "scale_and_shift" or (layer.tag == "generic" and weights.ndim < 2):
            return torch.where(size > 0, size.clamp(LEAST_SIZE, VECTOR_SIZE), VECTOR_SIZE)
        outputs, inputs = layer.part_shapes()[0][1:][:: -1 if layer.transposed else 1]
        width = max(inputs, min(outputs, MOST_OUTPUTS), 1)
        return torch.where(size > 0, size.clamp_min(LEAST_SIZE), (3 * width) ** -0.5)

    def _is_matrix(self, name: str) -> bool:
        return name != "D" and self._stacks[name].ndim == 4

    def _runs(self, kind: Callable[[int], Any]) -> Iterator[tuple[Any, slice]]:
        """The stretches of layers that are of one kind, unless that is False."""
        for found, run in itertools.groupby(
            zip(map(kind, range(self._count)), itertools.count()), lambda pair: pair[0]
        ):
            if found:
                places = [place for _, place in run]
                yield found, slice(places[0], places[-1] + 1)

    def _host(self, place: int, name: str) -> Any:
        return self._entries[place][self._leads[place].prefix + name]

    def _set_host(self, place: int, **values: Any) -> None:
        self._entries[place].update((self._leads[place].prefix + name, value) for name, value in values.items())


def lie_in_a_row(first: Layer, second: Layer, places: Tensors) -> bool:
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
