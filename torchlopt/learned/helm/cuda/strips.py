# mypy: ignore-errors
"""The passes that need no product, a strip of rows to a program. ../tiles.py is the same in torch."""

import triton
import triton.language as tl

from torchlopt.learned.helm.cuda import rows, tables
from torchlopt.learned.helm.cuda.rows import CONTROLS_ROW, SLAB_ROW, SUMS_ROW, floats, length, moderate, task_of
from torchlopt.learned.kernels.cuda.memory import FLOAT32, read

_STRIP, _SLOTS_AT_ONCE = tl.constexpr(tables.STRIP), tl.constexpr(512)


@triton.jit
def _height(slab, listings, LISTED: tl.constexpr):
    """The rows that have a gradient."""
    if LISTED:
        height = tl.load(listings + 2 * tl.load(slab + rows.TENSOR) + 1).to(tl.int32)
    else:
        height = length(slab, rows.ROWS, 1)
    return height


@triton.jit
def _strip_count(slab, height, WIDTH: tl.constexpr):
    return tl.cdiv(height, _STRIP // WIDTH) * tl.cdiv(rows.columns_in(slab, False), WIDTH)


@triton.jit
def _strip(
    slab, addresses, listings, height, strip,
    GRAD: tl.constexpr, ALIGNED: tl.constexpr, WIDTH: tl.constexpr, LISTED: tl.constexpr,
):  # fmt: skip
    """Its gradient, its rows and columns, which rows and entries exist, and its place in a row of strips."""
    columns = rows.columns_in(slab, ALIGNED)
    down, across = strip // tl.cdiv(columns, WIDTH), strip % tl.cdiv(columns, WIDTH)
    i = down * (_STRIP // WIDTH) + tl.arange(0, _STRIP // WIDTH)[:, None]
    j, exists = across * WIDTH + tl.arange(0, WIDTH)[None, :], i < height
    mask = exists & (j < columns)
    grad = rows.gradient(slab, addresses, i, j, mask, GRAD, ALIGNED)
    if LISTED:
        indices = tl.load(listings + 2 * tl.load(slab + rows.TENSOR)).to(tl.pointer_type(tl.int64))
        i = tl.load(indices + i, exists, other=0).to(tl.int32)
    return grad, i, j, exists, mask, across


@triton.jit
def measure(
    tasks, slabs, addresses, listings, partials, MOMENTA: tl.constexpr,
    PARAM: tl.constexpr, GRAD: tl.constexpr, ALIGNED: tl.constexpr, WIDTH: tl.constexpr, LISTED: tl.constexpr,
):  # fmt: skip
    """The controller's `Sums`, over this rank's rows."""
    number, part = task_of(tasks)
    slab, place = slabs + number * SLAB_ROW, tl.arange(0, SUMS_ROW)
    height, sums = _height(slab, listings, LISTED), tl.zeros((SUMS_ROW,), tl.float32)
    for strip in range(part, _strip_count(slab, height, WIDTH), length(slab, rows.PARTS, 1)):
        grad, i, j, _, mask, across = _strip(slab, addresses, listings, height, strip, GRAD, ALIGNED, WIDTH, LISTED)
        mask &= rows.is_own(slab, i)
        sums += tl.where(place == 0, tl.sum(tl.where(mask, tl.abs(grad), 0.0)), 0.0)
        if across == 0:
            traces, is_watched = rows.traces_at(slab, i, j, ALIGNED)
            watched = mask & is_watched
            sums += tl.where(place == 2, tl.sum(grad * tl.load(traces, watched, other=0.0)), 0.0)
            if not LISTED:
                sums += tl.where(place == 1, tl.sum(tl.where(watched & (grad == 0), 1.0, 0.0)), 0.0)
                if tl.load(slab + rows.MOMENTUM) != 0:
                    momentum = rows.momenta(slab, i, j, 0, watched, MOMENTA, ALIGNED)
                    param = moderate(read(rows.params_at(slab, addresses, i, j, PARAM, ALIGNED), watched, PARAM))
                    sums += tl.where(place == 3, tl.sum(grad * momentum), 0.0)
                    sums += tl.where(place == 4, tl.sum(momentum * momentum), 0.0)
                    sums += tl.where(place == 5, tl.sum(param * param), 0.0)
    tl.store(partials + (tl.load(slab + rows.STRIP_SLOT) + part) * SUMS_ROW + place, sums)


@triton.jit
def move_vectors(
    tasks, slabs, addresses, controls, taken, step_sizes, counts, descents, PARAM: tl.constexpr, GRAD: tl.constexpr
):
    """Step the momentum, the second moments and the parameter."""
    if tl.load(taken):
        number, part = task_of(tasks)
        slab = slabs + number * SLAB_ROW
        own, height = controls + tl.load(slab + rows.JOB) * CONTROLS_ROW, length(slab, rows.ROWS, 1)
        grad, i, j, _, mask, _ = _strip(slab, addresses, addresses, height, part, GRAD, False, 1, False)
        grad *= tl.load(own + rows.SCALE)
        momentum, ahead = rows.advance_momentum(slab, own, counts, grad, i, j, 0, mask, FLOAT32, False)
        at = floats(slab, rows.ROW_SQUARES, 0, False) + i
        squares = tl.load(at, mask, other=0.0)
        squares += tl.load(own + rows.MOMENTS_RATE) * (grad * grad - squares)
        tl.store(at, squares, mask)
        direction = ahead * tl.rsqrt(squares + tl.load(own + rows.DAMPING))
        rows.move(slab, addresses, own, step_sizes, counts, direction, mask, i, j, mask, PARAM, False)
        descent = rows.watch(slab, own, direction, momentum, i, j, mask, False)
        tl.store(descents + tl.load(slab + rows.DESCENT_SLOT) + part, descent)


@triton.jit
def move_tables(
    tasks, slabs, addresses, controls, taken, step_sizes, counts, descents, listings,
    PARAM: tl.constexpr, GRAD: tl.constexpr, ALIGNED: tl.constexpr, WIDTH: tl.constexpr, LISTED: tl.constexpr,
):  # fmt: skip
    """Step the rows of what has turned out to be a table."""
    number, part = task_of(tasks)
    slab = slabs + number * SLAB_ROW
    own = controls + tl.load(slab + rows.JOB) * CONTROLS_ROW
    if tl.load(taken) & (tl.load(own + rows.IS_TABLE) > 0):
        height, descent = _height(slab, listings, LISTED), 0.0
        for strip in range(part, _strip_count(slab, height, WIDTH), length(slab, rows.PARTS, 1)):
            grad, i, j, exists, mask, across = _strip(
                slab, addresses, listings, height, strip, GRAD, ALIGNED, WIDTH, LISTED
            )
            grad *= tl.load(own + rows.SCALE)
            direction = grad * rows.row_scales(slab, own, grad, i, across, exists, True)
            is_active = tl.sum(tl.abs(grad), 1, keep_dims=True) > 0
            rows.move(slab, addresses, own, step_sizes, counts, direction, is_active, i, j, mask, PARAM, ALIGNED)
            if across == 0:
                descent += rows.watch(slab, own, direction, grad, i, j, mask & is_active, ALIGNED)
        tl.store(descents + tl.load(slab + rows.DESCENT_SLOT) + part, descent)


@triton.jit
def add_up(partials, bounds, totals, COLUMNS: tl.constexpr):
    """One job's totals of its slots of partial sums. With atomics, their order and so their bits would vary."""
    job, columns = tl.program_id(0), tl.arange(0, COLUMNS)
    end, total = tl.load(bounds + job + 1), tl.zeros((_SLOTS_AT_ONCE, COLUMNS), tl.float32)
    for start in range(tl.load(bounds + job), end, _SLOTS_AT_ONCE):
        slot = (start + tl.arange(0, _SLOTS_AT_ONCE)[:, None]).to(tl.int64)
        total += tl.load(partials + slot * COLUMNS + columns[None, :], slot < end, other=0.0)
    tl.store(totals + job.to(tl.int64) * COLUMNS + columns, tl.sum(total, 0))
