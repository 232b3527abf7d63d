# mypy: ignore-errors
"""How a program finds its task, and reads the rows that tables.py has made."""

import triton
import triton.language as tl

from torchlopt.learned.helm import momentum, steering, tiles
from torchlopt.learned.helm.cuda.tables import FactorRow, SlabRow
from torchlopt.learned.helm.geometry import BLOCK
from torchlopt.learned.helm.records import Controls
from torchlopt.learned.kernels.cuda.memory import FLOAT32, INT8, draws, pointer, read, write_rounded


def columns_of(row, names):
    """The places of some fields of a named tuple."""
    return [tl.constexpr(row._fields.index(name)) for name in names.split()]


JOB, TENSOR, PARTICLE, GROUP, ROWS, COLUMNS = columns_of(SlabRow, "job tensor particle group rows columns")
SAMPLE, BANDS, BLOCK_ROWS = columns_of(SlabRow, "sample bands block")
OWN_START, OWN_STOP, OFFSET, FIRST, EXCHANGED = columns_of(SlabRow, "own_start own_stop offset first exchanged_grad")
TRACE, MOMENTUM, ROW_SQUARES, LEFT, RIGHT = columns_of(SlabRow, "trace momentum row_squares left right")
(MOMENTUM_SCALES,) = columns_of(SlabRow, "momentum_scales")
FIRST_SPAN, PARTS, STRIP_SLOT, DESCENT_SLOT = columns_of(SlabRow, "first_span parts strip_slot descent_slot")
ROW_STRIDE, INNER, OUTER_STRIDE, INNER_STRIDE = columns_of(SlabRow, "row_stride inner outer_stride inner_stride")

FACTOR_JOB, MOMENTS, ROOTS, LENGTH, WIDTH, SPREAD = columns_of(FactorRow, "job moments roots length width spread")
SIDE, OTHER_SIDE, COUNTS, KEEPS = columns_of(FactorRow, "side other_side counts keeps")
TRACES, TRACE_COLUMN, PARTIALS, SPANS = columns_of(FactorRow, "traces trace_column partials spans")

SLAB_ROW, FACTOR_ROW = (tl.constexpr(len(row._fields)) for row in (SlabRow, FactorRow))

IS_TABLE, SCALE, STEP, MOMENTUM_RATE, LOOKAHEAD = columns_of(Controls, "is_table scale step momentum_rate lookahead")
DECAY, CAUTIOUS_DECAY, TABLE_DECAY = columns_of(Controls, "decay cautious_decay table_decay")
MOMENTS_RATE, FACTORS_RATE, REFRESH = columns_of(Controls, "moments_rate factors_rate refreshes_roots")
DAMPING, WEIGHT, INVERSE_TOTAL_WEIGHT = columns_of(Controls, "damping weight inverse_total_weight")
CONTROLS_ROW, SUMS_ROW = tl.constexpr(len(Controls._fields)), tl.constexpr(steering.SUMS_ROW)
_BLOCK, _LEAST_SHARE = tl.constexpr(BLOCK), tl.constexpr(tiles.MOST_BOOST**-2)
_MOST_DECAYED, _EXTREME = tl.constexpr(tiles.MOST_DECAYED), tl.constexpr(tiles.EXTREME)
_MOST_INT8, _LEAST_SCALE = tl.constexpr(float(momentum.MOST_INT8)), tl.constexpr(momentum.LEAST_SCALE)
# Triton's cache key holds the constants that a program reads by their bare names, and not those read as `rows.X`.
# So `length`, which every program that reads a row calls, names them all.
_ALL = tl.constexpr(str([(name, value) for name, value in globals().items() if isinstance(value, tl.constexpr)]))


@triton.jit
def length(row, column: tl.constexpr, MULTIPLE: tl.constexpr):
    """A number that fits 32 bits. Loads are wide only if their masks and strides are known to be multiples."""
    tl.static_assert(_ALL != "")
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
def moderate(param):
    return tl.where(tl.abs(param) < _EXTREME, param, 0.0)


@triton.jit
def task_of(tasks):
    """The number of this program's row, and which part of that row's work it does."""
    return tl.load(tasks + 2 * tl.program_id(0)), tl.load(tasks + 2 * tl.program_id(0) + 1)


@triton.jit
def columns_in(slab, ALIGNED: tl.constexpr):
    return length(slab, COLUMNS, 8 if ALIGNED else 1)


@triton.jit
def is_inside(slab, i, j, ALIGNED: tl.constexpr):
    return (i < length(slab, ROWS, 1)) & (j < columns_in(slab, ALIGNED))


@triton.jit
def is_own(slab, i):
    return (i >= length(slab, OWN_START, 1)) & (i < length(slab, OWN_STOP, 1))


@triton.jit
def _stored(slab, i, j, ALIGNED: tl.constexpr):
    """Where entry (i, j) of a parameter or gradient lies, whatever its strides."""
    if ALIGNED:
        place = i * columns_in(slab, True) + j
    else:
        inner = length(slab, INNER, 1)
        across = j // inner * length(slab, OUTER_STRIDE, 1) + j % inner * length(slab, INNER_STRIDE, 1)
        place = i * length(slab, ROW_STRIDE, 1) + across
    return place


@triton.jit
def gradient(slab, addresses, i, j, mask, GRAD: tl.constexpr, ALIGNED: tl.constexpr):
    """Its entries, not yet scaled."""
    exchanged = tl.load(slab + EXCHANGED)
    address = tl.where(exchanged != 0, exchanged, tl.load(addresses + 2 * tl.load(slab + TENSOR) + 1))
    start = elements(address, tl.where(exchanged != 0, 0, tl.load(slab + OFFSET)), GRAD, ALIGNED)
    return read(start + _stored(slab, i, j, ALIGNED), mask, GRAD)


@triton.jit
def params_at(slab, addresses, i, j, PARAM: tl.constexpr, ALIGNED: tl.constexpr):
    start = elements(tl.load(addresses + 2 * tl.load(slab + TENSOR)), tl.load(slab + OFFSET), PARAM, ALIGNED)
    return start + _stored(slab, i, j, ALIGNED)


@triton.jit
def _place_in_tensor(slab, i, j, ALIGNED: tl.constexpr):
    return length(slab, FIRST, 1) + (i * columns_in(slab, ALIGNED) + j)


@triton.jit
def _momenta_at(slab, i, j, MOMENTA: tl.constexpr, ALIGNED: tl.constexpr):
    return pointer(tl.load(slab + MOMENTUM), MOMENTA, ALIGNED) + (i * columns_in(slab, ALIGNED) + j)


@triton.jit
def _momentum_scales_at(slab, i, across):
    tiles = tl.cdiv(columns_in(slab, False), length(slab, BLOCK_ROWS, 1))
    return floats(slab, MOMENTUM_SCALES, 0, False) + (i * tiles + across), i < length(slab, ROWS, 1)


@triton.jit
def momenta(slab, i, j, across, mask, MOMENTA: tl.constexpr, ALIGNED: tl.constexpr):
    """Entries of the column of tiles number `across`."""
    values = read(_momenta_at(slab, i, j, MOMENTA, ALIGNED), mask, MOMENTA)
    if MOMENTA == INT8:
        at, exists = _momentum_scales_at(slab, i, across)
        values *= tl.load(at, exists, other=0.0)
    return values


@triton.jit
def _in_sample(slab, i, j, ALIGNED: tl.constexpr):
    """Each entry's place among the watched ones of its row, and whether it is one."""
    sample = length(slab, SAMPLE, 4 if ALIGNED else 1)
    band = i % length(slab, BLOCK_ROWS, 1) % length(slab, BANDS, 1)
    place = j - tl.minimum(band * sample, columns_in(slab, ALIGNED) - sample)
    return place, (place >= 0) & (place < sample)


@triton.jit
def traces_at(slab, i, j, ALIGNED: tl.constexpr):
    """Also which of these entries are watched."""
    place, is_watched = _in_sample(slab, i, j, ALIGNED)
    return floats(slab, TRACE, 0, ALIGNED) + (i * length(slab, SAMPLE, 4 if ALIGNED else 1) + place), is_watched


@triton.jit
def row_scales(slab, own, grad, i, across, exists, STORES: tl.constexpr):
    """For the scaled gradient of whole rows of a tile, the inverse root of each row's mean square over the steps."""
    columns = columns_in(slab, False)
    at = floats(slab, ROW_SQUARES, 0, False) + (i * tl.cdiv(columns, _BLOCK) + across)
    squares = tl.sum(grad * grad, 1, keep_dims=True) / tl.minimum(columns - across * _BLOCK, _BLOCK)
    weighted = tl.load(at, exists, other=0.0) + tl.load(own + WEIGHT) * squares
    if STORES:
        # Several warps may hold one row, and all of them must have read it.
        tl.debug_barrier()
        tl.store(at, weighted, exists)
    return tl.rsqrt(tl.maximum(weighted * tl.load(own + INVERSE_TOTAL_WEIGHT), squares * _LEAST_SHARE) + 1e-20)


@triton.jit
def advance_momentum(slab, own, counts, grad, i, j, across, mask, MOMENTA: tl.constexpr, ALIGNED: tl.constexpr):
    """Take in the scaled gradient of whole rows of a tile. Gives the momentum, and the point ahead."""
    at, momentum = _momenta_at(slab, i, j, MOMENTA, ALIGNED), momenta(slab, i, j, across, mask, MOMENTA, ALIGNED)
    momentum += tl.load(own + MOMENTUM_RATE) * (grad - momentum)
    mixed = tl.load(counts + tl.load(slab + PARTICLE)) * 2654435761 & 0xFFFFFFFF
    index, seed = _place_in_tensor(slab, i, j, ALIGNED), (mixed ^ mixed >> 15) * 1540483477 >> 16 & 0xFFFF
    if MOMENTA == INT8:
        scales = tl.maximum(tl.max(tl.abs(momentum), 1, keep_dims=True) / _MOST_INT8, _LEAST_SCALE)
        units = tl.floor(momentum * (1 / scales) + draws(index, seed).to(tl.float32) / 65536)
        tl.store(at, tl.minimum(tl.maximum(units, -_MOST_INT8), _MOST_INT8).to(tl.int8), mask)
        scales_at, exists = _momentum_scales_at(slab, i, across)
        # Several warps may hold one row, and all of them must have read its scale.
        tl.debug_barrier()
        tl.store(scales_at, scales, exists)
    else:
        write_rounded(at, momentum, mask, index, seed, MOMENTA)
    return momentum, momentum + tl.load(own + LOOKAHEAD) * (grad - momentum)


@triton.jit
def move(
    slab, addresses, own, step_sizes, counts, direction, is_active, i, j, mask,
    PARAM: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """Step this rank's entries of the parameter. What would not change is not even read."""
    step, step_size = tl.load(own + STEP), step_sizes + 2 * tl.load(slab + GROUP)
    lr, weight_decay = tl.load(step_size).to(tl.float32), tl.load(step_size + 1).to(tl.float32)
    decay, table_decay = step * tl.load(own + DECAY) + weight_decay, tl.load(own + TABLE_DECAY)
    mask &= is_own(slab, i) & (tl.where(is_active, 1.0, decay + table_decay) != 0)
    params = params_at(slab, addresses, i, j, PARAM, ALIGNED)
    param = read(params, mask, PARAM)
    decayed = moderate(param)
    inwards = tl.minimum(tl.maximum(tl.where(decayed > 0, 2.0, -2.0) * direction, 0.0), 1.0)
    own_decay = tl.load(own + CAUTIOUS_DECAY) * inwards + table_decay * _MOST_DECAYED / tl.maximum(
        tl.abs(decayed), _MOST_DECAYED
    )
    own_decay *= tl.minimum(tl.maximum(decayed, -_MOST_DECAYED), _MOST_DECAYED)
    param -= lr * (step * (direction + own_decay) + decay * decayed)
    index = _place_in_tensor(slab, i, j, ALIGNED)
    write_rounded(params, param, mask, index, tl.load(counts + tl.load(slab + PARTICLE)), PARAM)


@triton.jit
def watch(slab, own, direction, momentum, i, j, mask, ALIGNED: tl.constexpr):
    """Add the step of this rank's watched entries to their trace. Gives the sum of their descent."""
    traces, is_watched = traces_at(slab, i, j, ALIGNED)
    mask &= is_own(slab, i) & is_watched
    trace = tl.load(traces, mask, other=0.0)
    tl.store(traces, trace + tl.load(own + WEIGHT) * tl.load(own + STEP) * direction, mask)
    return tl.sum(tl.where(mask, direction * momentum, 0.0))
