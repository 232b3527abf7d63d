"""How a tensor is seen, and the forms of its state. Both follow from its shape and its marks alone."""

import enum
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchlopt.learned.helm.records import Signals
from torchlopt.learned.rule import Shape
from torchlopt.learned.tensorwise import Marks

BLOCK, _THIN_BLOCK = 128, 32
NARROW_DTYPES = torch.bfloat16, torch.int8


class Kind(enum.IntEnum):
    """What a tensor keeps. csrc/call.h has the same codes.

    Attributes:
        VECTOR: A momentum and a second moment for each element.
        TABLE: A second moment for each row, and no momentum.
        TALL: As a table, with a momentum and a right factor. It steps as a table if its first gradient is a table's.
        MATRIX: A momentum, and a factor on each side.
    """

    VECTOR = 0
    TABLE = 1
    TALL = 2
    MATRIX = 3


# The first of these entries that a state has tells its kind.
_KIND_BY_ENTRY = {"left": Kind.MATRIX, "right": Kind.TALL, "momentum": Kind.VECTOR}


class Packing(NamedTuple):
    """How a matrix saves memory. budget.py chooses it.

    Attributes:
        momentum_dtype: One of `NARROW_DTYPES`, or None for that of the other state.
        left, right: The widest blocks that each factor may have. They are powers of 2.
    """

    momentum_dtype: torch.dtype | None = None
    left: int = BLOCK
    right: int = BLOCK


class Geometry(NamedTuple):
    """A stack of `matrices`, mostly of one. A vector is one column."""

    kind: Kind
    matrices: int
    rows: int
    columns: int
    packing: Packing = Packing()

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.matrices, self.rows, self.columns

    @property
    def block(self) -> int:
        """The side of a tile. An adapter's is small, or its factors would dwarf it."""
        short, long = sorted((self.rows, self.columns))
        is_thin = self.kind is Kind.MATRIX and short <= 64 and long >= 64 * short
        return _THIN_BLOCK if is_thin else BLOCK

    @property
    def widths(self) -> tuple[int, int]:
        """Of the blocks of the left factor and of the right one. A tile spans one block, or several narrow ones."""
        return min(self.rows, self.block, self.packing.left), min(self.columns, self.block, self.packing.right)

    @property
    def sample(self) -> int:
        """The controller watches this many columns of each row."""
        return min(self.block, max(1, min(self.columns // 2, 16), self.columns // 8))

    @property
    def bands(self) -> int:
        """The rows take turns at watching this many runs of columns, and with 1 all watch the first.

        The inputs of a narrow layer may differ in scale by decades, so that none can stand for the others.
        """
        return math.ceil(self.columns / self.sample) if self.kind is Kind.MATRIX and self.columns <= self.block else 1

    def as_shapes(self, is_sparse: bool = False) -> tuple[int, ...]:
        """Its entry of the controller's `Shapes`."""
        counts = self.matrices * self.rows * self.columns, self.matrices * self.rows * self.sample
        return self.kind is Kind.VECTOR, self.kind is Kind.TALL, self.rows, self.columns, *counts, is_sparse

    def marks_for(self, shape: Shape) -> Marks:
        """Those under which a tensor of this shape is seen so."""
        is_turned = (self.rows, self.columns) != matrix_shape(shape, False)
        return Marks(is_turned, self.kind is Kind.TABLE, self.kind is Kind.TALL, self.matrices > 1, None, self.packing)

    def state_shapes(self) -> dict[str, Shape]:
        """`left` and `right` are block-diagonal factors and their inverse roots, each stored as its rows.

        `trace` is the path that the watched entries have taken: the weighted sum of their steps.
        A momentum in int8 counts in units of `momentum_scales`, of which each row of each tile has its own.
        """
        count, rows, columns = self.shape
        shapes: dict[str, Shape] = {"signals": (len(Signals._fields),), "trace": (count, rows, self.sample)}
        if self.kind is not Kind.TABLE:
            shapes["momentum"] = self.shape
        by_tile = count, rows, math.ceil(columns / self.block)
        if self.packing.momentum_dtype is torch.int8:
            # torch.distributed.checkpoint would copy the units into a float momentum of their shape, with no error.
            shapes |= {"momentum": (1, *self.shape), "momentum_scales": by_tile}
        if self.kind is Kind.MATRIX:
            shapes["left"] = 2, count, rows, self.widths[0]
        else:
            shapes["row_squares"] = by_tile
        if self.kind >= Kind.TALL:
            shapes["right"] = 2, count, columns, self.widths[1]
        return shapes

    def dtype_of(self, name: str, usual: torch.dtype) -> torch.dtype:
        """Of an entry of its state."""
        return self.packing.momentum_dtype or usual if name == "momentum" else usual


def geometry_of(shape: Shape, marks: Marks) -> Geometry:
    """For a tensor that has no state yet."""
    if not math.prod(shape):
        return Geometry(Kind.VECTOR, 1, 0, 1)
    if marks.embedding and not marks.output and len(shape) == 2:
        return Geometry(Kind.TABLE, 1, shape[0], shape[1])
    packing = marks.packing or Packing()
    # No convolution has so long a kernel and so few channels.
    if len(shape) == 3 and min(shape[1:]) > 1 and (marks.stack or (min(shape[1:]) >= 32 and shape[0] <= 512)):
        return Geometry(Kind.MATRIX, shape[0], shape[1], shape[2], packing)
    rows, columns = matrix_shape(shape, marks.jax_layout)
    if rows == 1:
        return Geometry(Kind.VECTOR, 1, columns, 1)
    is_tall = rows > BLOCK and len(shape) == 2 and (marks.output or rows >= 8 * columns)
    return Geometry(Kind.TALL if is_tall else Kind.MATRIX, 1, rows, columns, packing)


def geometry_of_state(param: Tensor, state: dict[str, Tensor], leading: int = 0) -> Geometry:
    """The one that `state` was made for. All tensors have `leading` particle axes."""
    shapes, dtype = tuple([(name, value.shape) for name, value in state.items()]), state.get("momentum", param).dtype
    return _read_geometry(param.shape, shapes, dtype if dtype in NARROW_DTYPES else None, leading)


@functools.lru_cache(maxsize=4096)
def _read_geometry(
    param_shape: Shape, entries: tuple[tuple[str, Shape], ...], momentum_dtype: torch.dtype | None, leading: int
) -> Geometry:
    shapes, particles, shape = dict(entries), param_shape[:leading], param_shape[leading:]
    kind = next((kind for entry, kind in _KIND_BY_ENTRY.items() if entry in shapes), Kind.TABLE)
    matrices, rows, _ = (1, 1, 1, *shapes.get("trace", ()))[-3:]
    found = Geometry(kind, matrices, rows, math.prod(shape) // (matrices * rows) if matrices * rows else 1)
    if kind >= Kind.TALL:
        stored = ((1, *shapes.get(name, (BLOCK,)))[-1] for name in ("left", "right"))
        widths = zip(stored, found.widths, strict=True)
        left, right = (own if own < whole and own.bit_count() == 1 else BLOCK for own, whole in widths)
        found = found._replace(packing=Packing(momentum_dtype, left, right))
    if found == geometry_of(shape, found.marks_for(shape)) and shapes == {
        name: (*particles, *own) for name, own in found.state_shapes().items()
    }:
        return found
    raise ValueError(
        f"The state does not belong to a parameter of shape {tuple(param_shape)}. Call init with these parameters."
    )


def by_tile(values: Tensor, geometry: Geometry) -> Tensor:
    """The last axis cut into blocks, the last of which is filled up with zeros."""
    block = min(geometry.block, length := values.shape[-1])
    return (F.pad(values, (0, -length % block)) if length % block else values).unflatten(-1, (-1, block))


def matrix_shape(shape: Sequence[int], jax_layout: bool) -> tuple[int, int]:
    """The output channels against all else. What has fewer than two axes longer than 1 is a vector: one row."""
    sides = [side for side in shape if side != 1]
    if len(sides) < 2:
        return 1, math.prod(sides)
    cut = -1 if jax_layout else 1
    return math.prod(sides[:cut]), math.prod(sides[cut:])
