# mypy: ignore-errors
"""How a program finds its task, and reads the rows that tables.py has made."""

import triton
import triton.language as tl

from torchlopt.learned.kernels.cuda.memory import FLOAT32, pointer
from torchlopt.learned.rules.helm.controller import Controls
from torchlopt.learned.rules.helm.cuda.tables import FactorRow, PieceRow, TensorRow


def columns_of(row, names):
    """The places of some fields of a named tuple."""
    return [tl.constexpr(row._fields.index(name)) for name in names.split()]


ROWS, COLUMNS, SIZE, FIRST, MOMENTUM, DIRECTION = columns_of(TensorRow, "rows columns size first momentum direction")
MOMENTS, FACTORS_STRIDE, SIGNALS, GROUP = columns_of(TensorRow, "moments factors_stride signals group")
CHUNK_SLOT, TILE_SLOT = columns_of(TensorRow, "chunk_slot tile_slot")
ROW_STRIDE, INNER, OUTER_STRIDE, INNER_STRIDE = columns_of(TensorRow, "row_stride inner outer_stride inner_stride")

PIECE_TENSOR, PIECE_ROWS, GRAD_OFFSET, EXCHANGED_GRAD = columns_of(PieceRow, "tensor rows grad_offset exchanged_grad")
PIECE_MOMENTUM, PIECE_DIRECTION, LEFT, RIGHT = columns_of(PieceRow, "momentum direction left right")
PIECE_COUNTS, PIECE_SLOT, FIRST_SPAN = columns_of(PieceRow, "counts tile_slot first_span")

FACTOR_TENSOR, IS_RIGHT, FACTOR_MOMENTS, ROOTS = columns_of(FactorRow, "tensor is_right moments roots")
LENGTH, WIDTH, FACTOR_COUNTS = columns_of(FactorRow, "length width counts")
TRACE_SLOT, PARTIALS, SPANS = columns_of(FactorRow, "trace_slot partials spans")

TENSOR_ROW, PIECE_ROW, FACTOR_ROW = (tl.constexpr(len(row._fields)) for row in (TensorRow, PieceRow, FactorRow))

# A tensor's row of controls: the controller's, the gradient's scale, and whether new roots are due.
STEP, MOMENTUM_RATE, LOOKAHEAD, DECAY, MOMENTS_RATE, DAMPING = columns_of(Controls, " ".join(Controls._fields))
SCALE, REFRESH, CONTROLS_ROW = map(tl.constexpr, range(6, 9))
# Each task has a slot of this many partial sums, and each tensor a row of as many totals.
SUMS_ROW = tl.constexpr(4)

# Triton would compile a program again whenever one of these is 1, or a multiple of 16.
_COUNTS = "task_count slots tensor_count gram_floats stretch_count weight_count hidden_size"
program = triton.jit(do_not_specialize=_COUNTS.split())


@triton.jit
def find_task(tasks, task_count):
    """This program's particle, its job, and which part of the job it does."""
    task = tasks + 2 * (tl.program_id(0) % task_count)
    return (tl.program_id(0) // task_count).to(tl.int64), tl.load(task), tl.load(task + 1)


@triton.jit
def length(row, column: tl.constexpr, MULTIPLE: tl.constexpr):
    """A number that fits 32 bits. Loads are wide only if their masks and strides are known to be multiples."""
    value = tl.load(row + column).to(tl.int32)
    if MULTIPLE > 1:
        value = tl.multiple_of(value, MULTIPLE)
    return value


@triton.jit
def floats(row, column: tl.constexpr, offset, ALIGNED: tl.constexpr):
    """The pointer `offset` floats past an address of the state."""
    return pointer(tl.load(row + column) + 4 * offset, FLOAT32, ALIGNED)


@triton.jit
def elements(address, offset, STORAGE: tl.constexpr, ALIGNED: tl.constexpr):
    """The pointer `offset` elements into a parameter or a gradient."""
    return pointer(address + (4 if STORAGE == FLOAT32 else 2) * offset, STORAGE, ALIGNED)


@triton.jit
def in_memory(tensor, i, j):
    """Where entry (i, j) of a parameter or gradient lies, whatever its strides."""
    inner = length(tensor, INNER, 1)
    across = j // inner * length(tensor, OUTER_STRIDE, 1) + j % inner * length(tensor, INNER_STRIDE, 1)
    return i * length(tensor, ROW_STRIDE, 1) + across
