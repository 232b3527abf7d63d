# mypy: ignore-errors
"""The first pass, which sums the squared gradient over each factored axis, and the programs that step those sides.

Each tile leaves a part of a side's sums. From a job's SUMS lie part 0 of over_x and part 0 of over_y. The further
parts of over_x lie before them, backwards, and those of over_y behind them.
"""

import triton
import triton.language as tl

from torchlopt.learned.kernels.cuda.memory import read
from torchlopt.learned.rules.elementwise.cuda.features import LONGEST_IS_Y, clip
from torchlopt.learned.rules.elementwise.cuda.tiles import (
    FACTORING,
    MEANS,
    OVER_X,
    OVER_Y,
    PARTICLE,
    PARTS_X,
    PARTS_Y,
    SIZE,
    SUMS,
    WHOLE_X,
    WHOLE_Y,
    cut,
    elements,
    find_task,
    floats,
    fours,
    lengths,
)

# The first pass's tiles are BAND x STRIP, so that their parts of the sums take 1.2% of a large matrix's size.
BAND, STRIP = tl.constexpr(256), tl.constexpr(128)
# A program over a side does ENTRIES, TERMS of each sum at a time. One that averages it does LINES.
ENTRIES, TERMS, LINES = map(tl.constexpr, (128, 32, 8))


@triton.jit
def sum_squares(addresses, jobs, tasks, sums, finite, grad_clip, GRAD: tl.constexpr, ALIGNED: tl.constexpr):
    job, _, part = find_task(jobs, tasks)
    slabs, rows, middle, columns, inner = lengths(job)
    columns, size = fours(columns, ALIGNED), fours(tl.load(job + SIZE).to(tl.int32), ALIGNED)
    slab, band, strip, first_number = cut(job, part, BAND, STRIP)
    grad, is_factored = elements(addresses, job, 1, GRAD, ALIGNED), tl.load(job + FACTORING) != 0
    size_x, column = (slabs * columns).to(tl.int64), strip * STRIP + tl.arange(0, STRIP)
    over_x = sums + tl.load(job + SUMS)
    over_y = over_x + size_x + strip.to(tl.int64) * slabs * rows
    raw = tl.full((TERMS, STRIP), 0.0, tl.float32)
    clipped, start, end = raw, band * BAND, tl.minimum(rows, (band + 1) * BAND)
    while start < end:
        row = start + tl.arange(0, TERMS)
        number = first_number + row * middle
        at = number[:, None] * columns + column[None, :]
        g = read(grad + at, (row < end)[:, None] & (column < columns)[None, :] & (at < size), GRAD)
        raw += g * g
        g = clip(g, grad_clip)
        clipped += g * g
        tl.store(over_y + number, tl.sum(g * g, 1), (row < end) & is_factored & (inner == 1))
        start += TERMS
    tl.store(over_x - band * size_x + slab * columns + column, tl.sum(clipped, 0), (column < columns) & is_factored)
    tl.store(finite, 0, ~(tl.sum(raw) <= 3.4e38))


@triton.jit
def sum_periods(addresses, jobs, tasks, sums, grad_clip, GRAD: tl.constexpr):
    """The sums over y where its elements are not neighbours, as a convolution's input channels are not."""
    job, _, part = find_task(jobs, tasks)
    slabs, rows, _, columns, inner = lengths(job)
    entries = part * ENTRIES + tl.arange(0, ENTRIES)
    is_real = entries < slabs * rows * inner
    first = elements(addresses, job, 1, GRAD, False) + entries // inner * columns + entries % inner
    total, start = tl.full((TERMS, ENTRIES), 0.0, tl.float32), 0
    while start < columns // inner:
        terms = (start + tl.arange(0, TERMS))[:, None]
        g = clip(read(first[None, :] + terms * inner, (terms < columns // inner) & is_real[None, :], GRAD), grad_clip)
        total += g * g
        start += TERMS
    tl.store(sums + tl.load(job + SUMS) + slabs * columns + entries, tl.sum(total, 0), is_real)


@triton.jit
def advance_sides(jobs, tasks, sums, decays, taken, JOINS: tl.constexpr, ADVANCES: tl.constexpr):
    """Add up the parts of the sums, and step the averages. Shards do the one and then the other."""
    job, _, part = find_task(jobs, tasks)
    slabs, rows, _, columns, inner = lengths(job)
    size_x = slabs * columns
    programs_x = (size_x + ENTRIES - 1) // ENTRIES
    is_x = part < programs_x
    entries = tl.where(is_x, part, part - programs_x) * ENTRIES + tl.arange(0, ENTRIES)
    size = tl.where(is_x, size_x, slabs * rows * inner).to(tl.int64)
    own, is_real = sums + tl.load(job + SUMS) + tl.where(is_x, 0, size_x) + entries, entries < size
    if JOINS:
        parts, stride = tl.load(job + tl.where(is_x, PARTS_X, PARTS_Y)), tl.where(is_x, -size, size)
        totals, start = tl.full((TERMS, ENTRIES), 0.0, tl.float32), 0
        while start < parts:
            terms = (start + tl.arange(0, TERMS))[:, None]
            totals += tl.load(own[None, :] + terms * stride, (terms < parts) & is_real[None, :], other=0.0)
            start += TERMS
        total = tl.sum(totals, 0)
    else:
        total = tl.load(own, is_real, other=0.0)
    if ADVANCES:
        mean = total / tl.load(job + tl.where(is_x, WHOLE_X, WHOLE_Y)).to(tl.float32) + 1e-30
        averages = floats(job, tl.where(is_x, OVER_X, OVER_Y), False) + entries
        for k in tl.static_range(3):
            decay = tl.load(decays + 7 * tl.load(job + PARTICLE) + 4 + k)
            average = decay * tl.load(averages + k * size, is_real, other=0.0) + (1 - decay) * mean
            # Threads that hold copies of an entry must all have read it before one writes it.
            tl.debug_barrier()
            tl.store(averages + k * size, average, is_real & (tl.load(taken) != 0))
    else:
        tl.store(own, total, is_real)


@triton.jit
def average_side(jobs, tasks, means):
    """The mean of R along its factored axis. C has the same mean, which serves when R is spread over shards."""
    job, _, part = find_task(jobs, tasks)
    slabs, rows, middle, columns, inner = lengths(job)
    y = columns // inner
    is_x = tl.where(
        tl.load(job + FACTORING) == LONGEST_IS_Y, rows != tl.load(job + WHOLE_X), y == tl.load(job + WHOLE_Y)
    )
    length, stride = tl.where(is_x, y, rows), tl.where(is_x, inner, middle * inner)
    lines = part * LINES + tl.arange(0, LINES)
    is_real = lines < 3 * slabs * inner
    first = floats(job, tl.where(is_x, OVER_X, OVER_Y), False) + (lines // stride).to(tl.int64) * length * stride
    first += lines % stride
    total, start = tl.full((LINES, 256), 0.0, tl.float32), 0
    while start < length:
        terms = (start + tl.arange(0, 256))[None, :]
        total += tl.load(first[:, None] + terms * stride, (terms < length) & is_real[:, None], other=0.0)
        start += 256
    tl.store(means + tl.load(job + MEANS) + lines, tl.sum(total, 1) / length, is_real)
