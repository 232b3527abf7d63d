# mypy: ignore-errors
"""The factors' second moments and inverse roots, a block to a program, on tensor cores.

A block of 128 is worked through in parts, since two whole ones would not fit the shared memory of most GPUs.
"""

import triton
import triton.language as tl

from torchlopt.learned.helm import whitening
from torchlopt.learned.helm.cuda import rows, tables
from torchlopt.learned.helm.cuda.rows import CONTROLS_ROW, FACTOR_ROW, SLAB_ROW, floats, length, task_of

PART = tl.constexpr(tables.SMALL_BLOCK)
_SPAN, _TRACES_ROW = tl.constexpr(tables.SPAN), tl.constexpr(tables.TRACES_ROW)
_ITERATIONS, _DIAGONAL_AT_ONCE = tl.constexpr(len(whitening.STRETCHES)), tl.constexpr(1024)


@triton.jit
def product(left, right, total=None):
    return tl.dot(left, right, total, input_precision="tf32")


@triton.jit
def leading(values):
    """What a product keeps of its inputs."""
    return (values.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _places(factor, i, j, ALIGNED: tl.constexpr):
    """Of rows `i` of a factor and columns `j` of their tile, and which of them are stored."""
    width, first = length(factor, rows.WIDTH, 4 if ALIGNED else 1), i & length(factor, rows.SPREAD, 1)
    j -= first // 4 * 4 if ALIGNED else first
    return i.to(tl.int64) * width + j, (i < length(factor, rows.LENGTH, 1)) & (j >= 0) & (j < width)


@triton.jit
def _extent(factor, BLOCK: tl.constexpr):
    """Of its part in a tile."""
    return tl.minimum(length(factor, rows.LENGTH, 1), BLOCK)


@triton.jit
def root_at(factor, i, j, ALIGNED: tl.constexpr):
    at, mask = _places(factor, i, j, ALIGNED)
    return tl.load(floats(factor, rows.ROOTS, 0, ALIGNED) + at, mask, other=0.0)


@triton.jit
def _take_in(factor, at, mask, sums, rate, ALIGNED: tl.constexpr):
    moments = floats(factor, rows.MOMENTS, 0, ALIGNED) + at
    old = tl.load(factor + rows.KEEPS).to(tl.float32) * tl.load(moments, mask, other=0.0)
    tl.store(moments, old + rate * (sums / tl.load(factor + rows.OTHER_SIDE).to(tl.float32) - old), mask)


@triton.jit
def _whitened_gram(
    slab, addresses, other, scale, block, first, last,
    GRAD: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr, RIGHT: tl.constexpr,
):  # fmt: skip
    """Over the tiles from `first` to `last`, each under the root of the `other` side."""
    SOME: tl.constexpr = min(BLOCK, 2 * PART)
    sums, own_side = tl.zeros((BLOCK, BLOCK), tl.float32), block * BLOCK + tl.arange(0, BLOCK)
    for start in range(first * BLOCK, tl.minimum(last * BLOCK, length(other, rows.LENGTH, 1)), SOME):
        half = tl.zeros((BLOCK, SOME), tl.float32)
        for inner in range(0, _extent(other, BLOCK), PART):
            within = inner + tl.arange(0, PART)
            summed = start // BLOCK * BLOCK + within
            if RIGHT:
                i, j = summed[:, None], own_side[None, :]
                grad = tl.trans(
                    rows.gradient(slab, addresses, i, j, rows.is_inside(slab, i, j, ALIGNED), GRAD, ALIGNED)
                )
            else:
                i, j = own_side[:, None], summed[None, :]
                grad = rows.gradient(slab, addresses, i, j, rows.is_inside(slab, i, j, ALIGNED), GRAD, ALIGNED)
            root = root_at(other, start + tl.arange(0, SOME)[:, None], within[None, :], ALIGNED)
            half = product(scale * grad, tl.trans(root), half)
        sums = product(half, tl.trans(half), sums)
    return sums


@triton.jit
def _gram_by_row(
    slab, addresses, own, block, first, last, GRAD: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr
):
    sums, height = tl.zeros((BLOCK, BLOCK), tl.float32), length(slab, rows.ROWS, 1)
    for start in range(first * BLOCK, tl.minimum(last * BLOCK, height), PART):
        i, j = start + tl.arange(0, PART)[:, None], block * BLOCK + tl.arange(0, BLOCK)[None, :]
        grad = rows.gradient(slab, addresses, i, j, rows.is_inside(slab, i, j, ALIGNED), GRAD, ALIGNED)
        grad *= tl.load(own + rows.SCALE)
        grad *= rows.row_scales(slab, own, grad, i, block, i < height, False)
        sums = product(tl.trans(grad), grad, sums)
    return sums


@triton.jit
def sum_grams(
    tasks, slabs, addresses, controls, taken, factors, grams,
    GRAD: tl.constexpr, ALIGNED: tl.constexpr, TALL: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One block's sums of products over a span of tiles, at the steps whose gradient the factors take in."""
    number, part = task_of(tasks)
    slab, is_right = slabs + number // 2 * SLAB_ROW, number % 2 == 1
    own = controls + tl.load(slab + rows.JOB) * CONTROLS_ROW
    if tl.load(taken) & (tl.load(own + rows.FACTORS_RATE) > 0):
        factor = factors + tl.load(slab + tl.where(is_right, rows.RIGHT, rows.LEFT)) * FACTOR_ROW
        tiles = tl.cdiv(tl.load(slab + tl.where(is_right, rows.ROWS, rows.COLUMNS)).to(tl.int32), BLOCK)
        spans = tl.cdiv(tiles, _SPAN)
        block, span = part // spans, part % spans
        first = span * tl.cdiv(tiles, spans)
        last = first + tl.cdiv(tiles, spans)
        if TALL:
            sums = _gram_by_row(slab, addresses, own, block, first, last, GRAD, ALIGNED, BLOCK)
        else:
            other = factors + tl.load(slab + tl.where(is_right, rows.LEFT, rows.RIGHT)) * FACTOR_ROW
            scale = tl.load(own + rows.SCALE)
            if is_right:
                sums = _whitened_gram(slab, addresses, other, scale, block, first, last, GRAD, ALIGNED, BLOCK, True)
            else:
                sums = _whitened_gram(slab, addresses, other, scale, block, first, last, GRAD, ALIGNED, BLOCK, False)
        i, j = block * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
        at, exists = _places(factor, i, j, ALIGNED)
        start = tl.load(factor + rows.PARTIALS)
        if start < 0:
            _take_in(factor, at, exists, sums, tl.load(own + rows.FACTORS_RATE), ALIGNED)
        else:
            before = span + tl.where(is_right, tl.load(slab + rows.FIRST_SPAN), 0)
            start += before * tl.load(factor + rows.LENGTH) * tl.load(factor + rows.WIDTH)
            tl.store(grams + tl.multiple_of(start, 4 if ALIGNED else 1) + at, sums, exists)


@triton.jit
def join_grams(tasks, factors, controls, taken, grams, BLOCK: tl.constexpr):
    """Finish some rows of a factor that several tasks or ranks have summed. Ranks add up the result."""
    number, part = task_of(tasks)
    factor = factors + number * FACTOR_ROW
    rate = tl.where(
        tl.load(taken), tl.load(controls + tl.load(factor + rows.FACTOR_JOB) * CONTROLS_ROW + rows.FACTORS_RATE), 0.0
    )
    if (rate > 0) | (tl.load(factor + rows.KEEPS) == 0):
        at, mask = _places(factor, part * PART + tl.arange(0, PART)[:, None], tl.arange(0, BLOCK)[None, :], False)
        start, sums = grams + tl.load(factor + rows.PARTIALS), tl.zeros((PART, BLOCK), tl.float32)
        for _ in range(tl.where(rate > 0, length(factor, rows.SPANS, 1), 0)):
            sums += tl.load(start + at, mask, other=0.0)
            start += tl.load(factor + rows.LENGTH) * tl.load(factor + rows.WIDTH)
        _take_in(factor, at, mask, sums, rate, False)


@triton.jit
def _is_due(factor, controls, taken):
    return tl.load(taken) & (tl.load(controls + tl.load(factor + rows.FACTOR_JOB) * CONTROLS_ROW + rows.REFRESH) > 0)


@triton.jit
def sum_traces(factors, controls, taken, traces):
    """One program for each factor."""
    factor = factors + tl.program_id(0) * FACTOR_ROW
    if _is_due(factor, controls, taken):
        total = tl.zeros((_DIAGONAL_AT_ONCE,), tl.float32)
        for start in range(0, length(factor, rows.LENGTH, 1), _DIAGONAL_AT_ONCE):
            i = start + tl.arange(0, _DIAGONAL_AT_ONCE)
            j = (i & length(factor, rows.SPREAD, 1)) + i % length(factor, rows.WIDTH, 1)
            at, mask = _places(factor, i, j, False)
            total += tl.load(floats(factor, rows.MOMENTS, 0, False) + at, mask, other=0.0)
        place = tl.load(factor + rows.TRACES) * _TRACES_ROW + tl.load(factor + rows.TRACE_COLUMN)
        tl.store(traces + place, tl.sum(total) * tl.load(factor + rows.COUNTS).to(tl.float32))


@triton.jit
def _precise_product(left, right, width, BLOCK: tl.constexpr):
    """Of two blocks in scratch memory, which all threads have finished writing and may overwrite afterwards."""
    total, every = tl.zeros((BLOCK, BLOCK), tl.float32), tl.arange(0, BLOCK)
    tl.debug_barrier()
    for inner in range(0, width, PART):
        some = inner + tl.arange(0, PART)
        first, second = (
            tl.load(left + every[:, None] * BLOCK + some[None, :]),
            tl.load(right + some[:, None] * BLOCK + every[None, :]),
        )
        # The iteration amplifies errors, so each input is split in two. "tf32x3" would spill on sm_80.
        total = product(
            leading(first), second - leading(second), product(first - leading(first), leading(second), total)
        )
        total = product(leading(first), leading(second), total)
    tl.debug_barrier()
    return total


@triton.jit(do_not_specialize=["task_count"])
def refresh_roots(tasks, task_count, factors, controls, taken, traces, stretches, scratch, BLOCK: tl.constexpr):
    """Coupled Newton-Schulz iterations, where they are due. Each program takes its turns in three blocks of scratch."""
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    root = scratch + tl.program_id(0) * 3 * BLOCK * BLOCK
    inverse, correction, at = root + BLOCK * BLOCK, root + 2 * BLOCK * BLOCK, i * BLOCK + j
    for task in range(tl.program_id(0), task_count, tl.num_programs(0)):
        factor, block = factors + tl.load(tasks + 2 * task) * FACTOR_ROW, tl.load(tasks + 2 * task + 1)
        if _is_due(factor, controls, taken):
            damping = tl.load(controls + tl.load(factor + rows.FACTOR_JOB) * CONTROLS_ROW + rows.DAMPING)
            columns, width = tl.arange(0, _TRACES_ROW), _extent(factor, BLOCK)
            is_of_its_side = (columns == 0) == (tl.load(factor + rows.TRACE_COLUMN) == 0)
            trace = tl.sum(
                tl.load(traces + tl.load(factor + rows.TRACES) * _TRACES_ROW + columns, is_of_its_side, other=0.0)
            )
            stored, mask = _places(factor, block * BLOCK + i, j, False)
            moments = tl.load(floats(factor, rows.MOMENTS, 0, False) + stored, mask, other=0.0)
            moments /= trace / tl.load(factor + rows.SIDE).to(tl.float32) + 1e-20
            bound = tl.sqrt(tl.sum(moments * moments)) + damping
            tl.store(root + at, tl.where(i == j, moments + damping, moments) / bound)
            tl.store(inverse + at, tl.where(i == j, 1.0, 0.0))
            for turn in range(_ITERATIONS):
                stretch = tl.load(stretches + turn)
                square = stretch * stretch * _precise_product(inverse, root, width, BLOCK)
                tl.store(correction + at, stretch * (tl.where(i == j, 1.5, 0.0) - 0.5 * square))
                if turn < _ITERATIONS - 1:
                    tl.store(root + at, _precise_product(root, correction, width, BLOCK))
                tl.store(inverse + at, _precise_product(correction, inverse, width, BLOCK))
            tl.debug_barrier()
            for first in range(0, width, PART):
                some = first + tl.arange(0, PART)[:, None]
                places, exists = _places(factor, block * BLOCK + some, j, False)
                result = tl.load(inverse + some * BLOCK + j) * tl.rsqrt(bound)
                tl.store(floats(factor, rows.ROOTS, 0, False) + places, result, exists)
            tl.debug_barrier()
