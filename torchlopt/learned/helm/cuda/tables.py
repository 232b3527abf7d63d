"""What the programs know of their work: a row for each slab and factor, and the tasks of each launch.

A job is one tensor of one particle. A slab is the rows of one matrix that this rank steps together.
"""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlopt.learned.helm import momentum
from torchlopt.learned.helm.geometry import BLOCK, Geometry, Kind
from torchlopt.learned.helm.pieces import Piece
from torchlopt.learned.helm.shards import Shard
from torchlopt.learned.kernels.interface import STORAGE, Binding
from torchlopt.learned.kernels.tensor_table import Tasks, number_tasks, upload

# The elements of a strip, which is one task of a pass that needs no product.
STRIP = 4096
# The most tiles that one task sums. More would leave a tall table to a few programs; fewer need more partial sums.
SPAN = 64
# These many programs share out the rows of a sparse gradient, however many it lists.
MOST_LISTING = 128
# A matrix's traces: of its right factor, and of the left one of each of up to three slabs.
TRACES_ROW = 4
SMALL_BLOCK = 32


class Strides(NamedTuple):
    """Entry (i, j) of a parameter or gradient lies at `i * row + j // inner * outer + j % inner * within`."""

    row: int
    inner: int
    outer: int
    within: int


class SlabRow(NamedTuple):
    """State is given by its addresses, and `left` and `right` are rows of factors.

    Attributes:
        own_start, own_stop: Its rows that this rank holds. Other ranks have sent the rest.
        offset: Where its first row lies, or would lie, in the parameter and the gradient.
        first: Its first element's place in the whole tensor.
        first_span: Its sums for the right factor are the spans from this one on.
        parts: The programs that share out its strips.
    """

    job: int
    tensor: int
    particle: int
    group: int
    rows: int
    columns: int
    sample: int
    bands: int
    block: int
    own_start: int
    own_stop: int
    offset: int
    first: int
    exchanged_grad: int
    trace: int
    momentum: int
    momentum_scales: int
    row_squares: int
    left: int
    right: int
    first_span: int
    parts: int
    strip_slot: int
    descent_slot: int
    row_stride: int
    inner: int
    outer_stride: int
    inner_stride: int


class FactorRow(NamedTuple):
    """Some blocks of one side's factor.

    Attributes:
        spread: If its blocks are narrower than a tile, the bits of a row that give its first column there.
        side, other_side: Of the whole matrix.
        counts: Whether its trace enters the sum over the ranks.
        keeps: Whether its past does. The ranks add up a shared factor itself.
        traces: The row of its matrix.
        trace_column: Its own place there, which is 0 for a right factor.
        partials, spans: These many partial sums lie from there on, each shaped like the moments. With -1, one task
            does it all.
    """

    job: int
    moments: int
    roots: int
    length: int
    width: int
    spread: int
    side: int
    other_side: int
    counts: int
    keeps: int
    traces: int
    trace_column: int
    partials: int
    spans: int


class Tables:
    """All of them, on the device.

    Args:
        listed: The tensors whose gradients are sparse.

    Attributes:
        launches: For each program's name, its constants and its tasks.
        shared_matrices: These many first rows of the traces are to be added up among the ranks.
        slots: For "strip" and "descent", where each job's partial sums begin, and then their number.
    """

    def __init__(
        self, binding: Binding, shards: list[Shard], pieces: list[Piece], forms: list[Any], listed: Collection[int]
    ) -> None:
        self._rank, self._groups = binding.shards.rank if binding.shards else 0, binding.step_sizes.rows
        self._slabs: list[SlabRow] = []
        self._factors: list[FactorRow] = []
        self._tasks: dict[tuple[str, Any], list[tuple[int, int]]] = defaultdict(list)
        self._particles, self._slots, self.partial_floats = binding.count.numel(), {"strip": [0], "descent": [0]}, 0
        self.shared_matrices = self.matrices = sum(shard.is_shared for shard in shards)
        self._next_shared = itertools.count()
        by_tensor = defaultdict(list)
        for piece in pieces:
            by_tensor[piece.tensor].append(piece)
        for particle, (number, shard) in itertools.product(range(self._particles), enumerate(shards)):
            for bounds in self._slots.values():
                bounds.append(bounds[-1])
            job = _Job(particle * len(shards) + number, number, particle, shard, forms[number], number in listed)
            for matrix in range(shard.shape[0]):
                self._add_matrix(job, matrix, by_tensor[number])
        self._upload(binding.device)

    def _add_matrix(self, job: "_Job", matrix: int, pieces: list[Piece]) -> None:
        shard, geometry = job.shard, job.shard.geometry
        if geometry.kind < Kind.TALL or job.is_listed:
            for piece in pieces:
                self._add_slab(job, matrix, piece, 0, 0, 0)
            return
        traces = next(self._next_shared) if shard.is_shared else self.matrices
        self.matrices += not shard.is_shared
        spans = [self._spans(_height(piece), geometry) * piece.counts for piece in pieces]
        right = self._add_factor(job, matrix, shard.state["right"], sum(spans), True, traces, 0)
        for place, piece in enumerate(pieces):
            left = 0
            if geometry.kind is Kind.MATRIX:
                across = self._spans(geometry.columns, geometry)
                left = self._add_factor(job, matrix, piece.state["left"], across, piece.counts, traces, place + 1)
            self._add_tiles(job, piece, self._add_slab(job, matrix, piece, left, right, sum(spans[:place])))

    def _add_slab(self, job: "_Job", matrix: int, piece: Piece, left: int, right: int, first_span: int) -> int:
        shard, geometry, rows = job.shard, job.shard.geometry, _height(piece)
        own = piece.in_block[self._rank] if piece.in_block else slice(0, rows)
        held = piece.where[1]
        assert isinstance(held, slice)
        begin = matrix * shard.shape[1] + held.start - own.start
        offset = (job.particle * shard.shape[0] * shard.shape[1] + begin) * geometry.columns
        state = [self._address(piece.state.get(name), job, matrix) for name in _ADDRESSED]
        width = 1 if geometry.columns == 1 else SMALL_BLOCK if geometry.columns <= SMALL_BLOCK else BLOCK
        downs = math.ceil(rows * width / STRIP)
        parts = downs * math.ceil(geometry.columns / width)
        parts = min(parts, MOST_LISTING) if job.is_listed else parts
        row = [
            *(job.number, job.tensor, job.particle, self._groups[job.tensor]),
            *(rows, geometry.columns, geometry.sample, geometry.bands, geometry.block, own.start, own.stop),
            *(offset, (shard.cuts[self._rank] + begin) * geometry.columns, *state, left, right, first_span, parts),
            *(self._slots["strip"][-1], self._slots["descent"][-1], *job.form.strides),
        ]
        self._slabs.append(SlabRow(*row))
        self._slots["strip"][-1] += parts
        self._slots["descent"][-1] += max(parts, math.ceil(rows / geometry.block))
        slab, constants = len(self._slabs) - 1, _storage(job, piece) | {"WIDTH": width}
        if geometry.kind is Kind.VECTOR:
            self._plan("move_vectors", {name: constants[name] for name in ("PARAM", "GRAD")}, slab, parts)
        self._plan("measure", constants | _momenta(job) | {"LISTED": job.is_listed}, slab, parts)
        if geometry.kind in (Kind.TABLE, Kind.TALL):
            self._plan("move_tables", constants | {"LISTED": job.is_listed}, slab, parts)
        return slab

    def _add_tiles(self, job: "_Job", piece: Piece, slab: int) -> None:
        geometry, rows, constants = job.shard.geometry, _height(piece), _storage(job, piece)
        side = min(geometry.block, max(geometry.rows, geometry.columns))
        constants |= {"TALL": geometry.kind is Kind.TALL, "BLOCK": SMALL_BLOCK if side <= SMALL_BLOCK else BLOCK}
        down, across = (math.ceil(each / geometry.block) for each in (rows, geometry.columns))
        self._plan("move_tiles", constants | _momenta(job), slab, down * across)
        del constants["PARAM"]
        if geometry.kind is Kind.MATRIX:
            self._plan("sum_grams", constants, 2 * slab, down * self._spans(geometry.columns, geometry))
        self._plan("sum_grams", constants, 2 * slab + 1, across * self._spans(rows, geometry) * piece.counts)

    def _add_factor(
        self, job: "_Job", matrix: int, factor: Tensor, spans: int, counts: bool, traces: int, column: int
    ) -> int:
        (length, width), geometry = factor.shape[-2:], job.shard.geometry
        is_summed = column == 0 and job.shard.is_shared
        partials = -1 if spans == 1 and not is_summed else self.partial_floats
        sides = (geometry.rows, geometry.columns) if column else (geometry.columns, geometry.rows)
        entries = (self._address(each, job, matrix) for each in factor.unbind(-4))
        keeps = not is_summed or self._rank == 0
        extent = min(sides[0], geometry.block)
        spread = geometry.block - width if width < extent else 0
        row = [job.number, *entries, length, width, spread, *sides, counts, keeps, traces, column, partials, spans]
        self._factors.append(FactorRow(*row))
        number, constants = len(self._factors) - 1, {"BLOCK": SMALL_BLOCK if extent <= SMALL_BLOCK else BLOCK}
        if partials >= 0:
            self.partial_floats += math.ceil(spans * length * width / 4) * 4
            self._plan("join_grams", constants, number, math.ceil(length / SMALL_BLOCK))
        self._plan("refresh_roots", constants, number, math.ceil(length / extent))
        return number

    def _address(self, entry: Tensor | None, job: "_Job", matrix: int) -> int:
        """Of one matrix in an entry whose last three axes are matrices, rows and columns."""
        if entry is None:
            return 0
        each_particle = entry.flatten(0, -4).stride(0) if entry.ndim > 3 else 0
        return entry.data_ptr() + entry.itemsize * (job.particle * each_particle + matrix * entry.stride(-3))

    def _spans(self, length: int, geometry: Geometry) -> int:
        return math.ceil(length / (SPAN * geometry.block))

    def _plan(self, program: str, constants: dict[str, Any], row: int, parts: int) -> None:
        self._tasks[program, tuple(constants.items())].append((row, parts))

    def _upload(self, device: torch.device) -> None:
        self.slabs, self.factors = upload(self._slabs, device), upload(self._factors, device)
        self.slots = {name: (upload(each, device, torch.int32), each[-1]) for name, each in self._slots.items()}
        self.launches: dict[str, list[tuple[dict[str, Any], Tasks]]] = defaultdict(list)
        for (program, constants), tasks in self._tasks.items():
            rows, parts = zip(*tasks, strict=True)
            self.launches[program].append((dict(constants), number_tasks(rows, parts, device)))


class Form(NamedTuple):
    """How a parameter and its gradient lie in memory. Aligned ones are contiguous, from a multiple of 16 bytes."""

    param_storage: int
    grad_storage: int
    strides: Strides
    is_aligned: bool


def form_of(param: Tensor, grad: Tensor, geometry: Geometry) -> Form:
    strides = Strides(geometry.columns, 1, 1, 1) if param.is_contiguous() else strides_of(param, geometry.rows)
    assert strides is not None
    is_aligned = param.is_contiguous() and not (param.data_ptr() % 16 or grad.data_ptr() % 16)
    return Form(STORAGE[param.dtype], STORAGE[grad.dtype], strides, is_aligned)


def strides_of(param: Tensor, rows: int) -> Strides | None:
    """For a dense parameter seen as a matrix of `rows`, as one that is transposed or channels-last. Else None."""
    axes = [(size, stride) for size, stride in zip(param.shape, param.stride(), strict=True) if size > 1]
    cut = list(itertools.accumulate((size for size, _ in axes), operator.mul, initial=1)).index(rows)
    down, across = _merged(axes[:cut]), _merged(axes[cut:])
    in_memory = _merged(sorted(axes, key=lambda axis: -axis[1]))
    if len(down) != 1 or len(across) > 2 or in_memory != [(param.numel(), 1)]:
        return None
    return Strides(down[0][1], across[1][0] if len(across) == 2 else 1, across[0][1], across[-1][1])


class _Job(NamedTuple):
    number: int
    tensor: int
    particle: int
    shard: Shard
    form: Form
    is_listed: bool


_ADDRESSED = "grad", "trace", "momentum", "momentum_scales", "row_squares"


def _height(piece: Piece) -> int:
    return piece.state["trace"].shape[-2]


def _storage(job: _Job, piece: Piece) -> dict[str, Any]:
    """The constants that say how a program reads this piece."""
    geometry = job.shard.geometry
    wide = [entry for name, entry in piece.state.items() if name not in ("row_squares", "momentum_scales")]
    is_aligned = (
        job.form.is_aligned
        and not job.is_listed
        and geometry.columns % 8 == 0
        and all(entry.shape[-1] % 4 == 0 and entry.data_ptr() % 16 == 0 for entry in wide)
    )
    grad = STORAGE[piece.state["grad"].dtype] if piece.in_block else job.form.grad_storage
    return {"PARAM": job.form.param_storage, "GRAD": grad, "ALIGNED": is_aligned}


def _momenta(job: _Job) -> dict[str, Any]:
    return {"MOMENTA": momentum.STORAGE[job.shard.geometry.dtype_of("momentum", torch.float32)]}


def _merged(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Sizes and strides, with neighbours joined where one stride serves both."""
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        merged.append((merged.pop()[0] * size if merged and merged[-1][1] == size * stride else size, stride))
    return merged
