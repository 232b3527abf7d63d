"""What Helm's programs know of their work: a row for each tensor, piece and factor, and the tasks of each launch.

Addresses are those of the first particle. A program adds the offset of its own.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchlopt.learned.kernels.interface import STORAGE
from torchlopt.learned.kernels.tensor_table import Tasks, number_tasks, upload
from torchlopt.learned.rules.helm.pieces import Piece
from torchlopt.learned.rules.helm.shards import Shard

# The elements of one task in a flat pass.
CHUNK = 4096
# The most tiles that one task sums. More would leave a tall table to a few programs; fewer need more partial sums.
SPAN = 64


class Strides(NamedTuple):
    """Entry (i, j) of a parameter or gradient lies at `i * row + j // inner * outer + j % inner * within`."""

    row: int
    inner: int
    outer: int
    within: int


class TensorRow(NamedTuple):
    """`size` elements are this rank's, from element `first` on. `moments` is a vector's."""

    rows: int
    columns: int
    size: int
    first: int
    momentum: int
    direction: int
    moments: int
    factors_stride: int
    signals: int
    group: int
    chunk_slot: int
    tile_slot: int
    row_stride: int
    inner: int
    outer_stride: int
    inner_stride: int


class PieceRow(NamedTuple):
    """`left` and `right` are rows of factors. Its sums for the right one are the spans from `first_span` on."""

    tensor: int
    rows: int
    grad_offset: int
    exchanged_grad: int
    momentum: int
    direction: int
    left: int
    right: int
    counts: int
    tile_slot: int
    first_span: int


class FactorRow(NamedTuple):
    """`spans` partial sums lie from `partials` on, each shaped like the moments. With -1, one task does it all."""

    tensor: int
    is_right: int
    moments: int
    roots: int
    length: int
    width: int
    counts: int
    trace_slot: int
    partials: int
    spans: int


class Variant(NamedTuple):
    """What programs are compiled for. Aligned tensors are contiguous, in rows of a multiple of 16 bytes."""

    param_storage: int
    grad_storage: int
    aligned: bool


Launches: TypeAlias = dict[Variant, Tasks]


def strides_of(param: Tensor, rows: int) -> Strides | None:
    """For a dense parameter seen as a matrix of `rows`, as one that is transposed or channels-last. Else None."""
    axes = [(size, stride) for size, stride in zip(param.shape, param.stride(), strict=True) if size > 1]
    cut = list(accumulate((size for size, _ in axes), lambda a, b: a * b, initial=1)).index(rows)
    down, across = _merged(axes[:cut]), _merged(axes[cut:])
    in_memory = _merged(sorted(axes, key=lambda axis: -axis[1]))
    if len(down) != 1 or len(across) > 2 or in_memory != [(param.numel(), 1)]:
        return None
    return Strides(down[0][1], across[1][0] if len(across) == 2 else 1, across[0][1], across[-1][1])


class Tables:
    """All of them, on the device. Each `*_bounds` cuts a list of slots into the stretches that are added up."""

    def __init__(
        self,
        shards: list[Shard],
        pieces: list[Piece],
        params: list[Tensor],
        grads: list[Tensor],
        groups: list[int],
        block: int,
        rank: int,
    ) -> None:
        self._block, self._device = block, params[0].device
        self._tensors: list[TensorRow] = []
        self._pieces: list[PieceRow] = []
        self._factors: list[FactorRow] = []
        self._variants: list[Variant] = []
        self._piece_variants: list[Variant] = []
        self._chunk_bounds, self._tile_bounds, self._trace_bounds = [0], [0], [0]
        self.partial_floats = 0
        by_tensor = defaultdict(list)
        for piece in pieces:
            by_tensor[piece.tensor].append(piece)
        for number, (shard, param, grad, group) in enumerate(zip(shards, params, grads, groups, strict=True)):
            self._add_tensor(shard, by_tensor[number], param, grad, group, shard.cuts[rank])
        self._upload()

    def _add_tensor(
        self, shard: Shard, pieces: list[Piece], param: Tensor, grad: Tensor, group: int, first: int
    ) -> None:
        size, number, is_vector = shard.history.shape[-1], len(self._tensors), shard.rows == 1
        strides = Strides(shard.columns, 1, 1, 1) if param.is_contiguous() else strides_of(param, shard.rows)
        assert strides is not None
        history = shard.history.unbind(-2)
        starts = (
            param,
            grad,
            *history,
            *([shard.left] if is_vector else [*shard.left.unbind(-3), *shard.right.unbind(-3)]),
        )
        aligned = (
            param.is_contiguous()
            and (size if is_vector else shard.columns) % 8 == 0
            and (is_vector or shard.left.shape[-1] % 4 == 0)
            and all(each.data_ptr() % 16 == 0 for each in starts)
        )
        self._variants.append(Variant(STORAGE[param.dtype], STORAGE[grad.dtype], aligned))
        factors_stride = size if is_vector else 2 * shard.left.stride(-3)
        momentum, direction, moments, signals = map(Tensor.data_ptr, (*history, shard.left, shard.signals))
        state = momentum, direction, moments, factors_stride, signals
        slots = self._chunk_bounds[-1], self._tile_bounds[-1]
        self._tensors.append(TensorRow(shard.rows, shard.columns, size, first, *state, group, *slots, *strides))
        chunks = math.ceil(size / CHUNK)
        self._chunk_bounds.append(slots[0] + chunks)
        self._tile_bounds.append(slots[1] + chunks * is_vector)
        self._trace_bounds.append(self._trace_bounds[-1])
        right, right_spans = len(self._factors) + len(pieces), 0
        for piece in pieces:
            self._add_piece(piece, right, right_spans)
            right_spans += self._spans(piece.history.shape[-2]) * piece.counts
        self._trace_bounds.append(self._trace_bounds[-1])
        if not is_vector:
            # Shards add up the right factor, which each must write whether or not it has any rows.
            self._add_factor(number, True, shard.right, True, right_spans, len(shard.cuts) == 2)

    def _add_piece(self, piece: Piece, right: int, first_span: int) -> None:
        *_, rows, columns = piece.history.shape
        variant = self._variants[piece.tensor]
        if isinstance(piece.grad, Tensor):
            grad, variant = (0, piece.grad.data_ptr()), variant._replace(grad_storage=STORAGE[piece.grad.dtype])
        else:
            grad = piece.grad, 0
        # These programs never touch the parameter.
        self._piece_variants.append(variant._replace(param_storage=0))
        momentum, direction = map(Tensor.data_ptr, piece.history.unbind(-3))
        rest = len(self._factors), right, piece.counts, self._tile_bounds[-1], first_span
        self._pieces.append(PieceRow(piece.tensor, rows, *grad, momentum, direction, *rest))
        self._tile_bounds[-1] += self._blocks(rows) * self._blocks(columns)
        self._add_factor(piece.tensor, False, piece.left, piece.counts, self._spans(columns), True)

    def _add_factor(self, tensor: int, is_right: bool, factor: Tensor, counts: bool, spans: int, is_own: bool) -> None:
        *_, length, width = factor.shape
        partials = -1 if spans == 1 and is_own else self.partial_floats
        moments, roots = map(Tensor.data_ptr, factor.unbind(-3))
        rest = counts, self._trace_bounds[-1], partials, spans
        self._factors.append(FactorRow(tensor, is_right, moments, roots, length, width, *rest))
        self._trace_bounds[-1] += self._blocks(length)
        if partials >= 0:
            self.partial_floats += math.ceil(spans * length * width / 4) * 4

    def _upload(self) -> None:
        device, tensors, pieces, factors = self._device, self._tensors, self._pieces, self._factors
        self.tensors, self.pieces, self.factors = (upload(rows, device) for rows in (tensors, pieces, factors))
        bounds = self._chunk_bounds, self._tile_bounds, self._trace_bounds
        self.chunk_bounds, self.tile_bounds, self.trace_bounds = (upload(each, device, torch.int32) for each in bounds)
        self.slots = max(each[-1] for each in bounds)

        def chunks(number: int) -> int:
            return math.ceil(tensors[number].size / CHUNK)

        def sides(job: int) -> tuple[int, int]:
            """A job of sums is one side of one piece. Its own length, and the length that it sums over."""
            piece = pieces[job // 2]
            return (
                (tensors[piece.tensor].columns, piece.rows) if job % 2 else (piece.rows, tensors[piece.tensor].columns)
            )

        def blocks_of_factors(numbers: list[int]) -> Tasks:
            return number_tasks(numbers, [self._blocks(factors[number].length) for number in numbers], device)

        every = range(len(tensors))
        self.chunks = self._launches(every, self._variants.__getitem__, chunks)
        self.vector_chunks = self._launches(
            (n for n in every if tensors[n].rows == 1), self._variants.__getitem__, chunks
        )
        self.tiles = self._launches(
            range(len(pieces)), self._piece_variants.__getitem__, lambda n: math.prod(map(self._blocks, sides(2 * n)))
        )
        jobs = [job for job in range(2 * len(pieces)) if job % 2 == 0 or pieces[job // 2].counts]
        # The longest tasks start first, so that the short ones fill the end of the launch.
        jobs.sort(key=lambda job: -self._blocks(sides(job)[1]) / self._spans(sides(job)[1]))
        self.grams = self._launches(
            jobs,
            lambda job: self._piece_variants[job // 2],
            lambda job: self._blocks(sides(job)[0]) * self._spans(sides(job)[1]),
        )
        self.joined_blocks = blocks_of_factors([number for number, row in enumerate(factors) if row.partials >= 0])
        self.blocks = blocks_of_factors(list(range(len(factors))))

    def _launches(
        self, jobs: Iterable[int], variant_of: Callable[[int], Variant], parts_of: Callable[[int], int]
    ) -> Launches:
        alike = defaultdict(list)
        for job in jobs:
            alike[variant_of(job)].append(job)
        return {variant: number_tasks(own, list(map(parts_of, own)), self._device) for variant, own in alike.items()}

    def _blocks(self, length: int) -> int:
        return math.ceil(length / self._block)

    def _spans(self, length: int) -> int:
        return math.ceil(self._blocks(length) / SPAN)


def _merged(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Sizes and strides, with neighbours joined where one stride serves both."""
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        merged.append((merged.pop()[0] * size if merged and merged[-1][1] == size * stride else size, stride))
    return merged
