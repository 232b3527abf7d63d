# mypy: ignore-errors
"""How a program finds its elements. tables.py makes the tables.

A job is one slice of one particle's tensor, seen as slabs of ROWS x COLUMNS. A tile is a band of a slab's rows,
WIDTH columns wide. It is read in blocks of (THREADS, 4), where a thread holds four neighbours: 16 bytes of float32.
"""

import triton
import triton.language as tl

from torchlopt.learned.kernels.cuda.memory import FLOAT32, pointer

# The columns of the table of jobs, as in `tables.Job`.
TENSOR, PARTICLE, FIRST, SIZE, STEP_ROW, MOMENTUM, RMS, OVER_X, OVER_Y = map(tl.constexpr, range(9))
FACTORING, SLABS, ROWS, MIDDLE, COLUMNS, INNER, WHOLE_X, WHOLE_Y, WIDTH = map(tl.constexpr, range(9, 18))
SUMS, PARTS_X, PARTS_Y, MEANS, FIRST_TILE, TILE_COUNT, JOB_COLUMNS = map(tl.constexpr, range(18, 25))
# An unfactored tensor; a factored one with one value of over_y in each row; and one with INNER of them, in turn.
FLAT, MATRIX, PERIODIC = map(tl.constexpr, range(3))
# A tile is long enough for the sums at its end to take a tenth of its instructions.
THREADS, TILE = tl.constexpr(128), tl.constexpr(16384)


@triton.jit
def find_task(jobs, tasks):
    """This program's row of the jobs, that row's number, and which part of the job it does."""
    task = tasks + 2 * tl.program_id(0)
    number = tl.load(task).to(tl.int64)
    return jobs + number * JOB_COLUMNS, number, tl.load(task + 1)


@triton.jit
def lengths(job):
    """As 32-bit integers, whose division is fast."""
    return (
        tl.load(job + SLABS).to(tl.int32),
        tl.load(job + ROWS).to(tl.int32),
        tl.load(job + MIDDLE).to(tl.int32),
        tl.load(job + COLUMNS).to(tl.int32),
        tl.load(job + INNER).to(tl.int32),
    )


@triton.jit
def fours(value, ALIGNED: tl.constexpr):
    """`value`, which if ALIGNED is a multiple of 4, in a form that tells the compiler so."""
    if ALIGNED:
        value = (value >> 2) * 4
    return value


@triton.jit
def elements(addresses, job, which: tl.constexpr, STORAGE: tl.constexpr, ALIGNED: tl.constexpr):
    """Where the job's share of the parameter (0) or of the gradient (1) starts."""
    address = tl.load(addresses + 2 * tl.load(job + TENSOR) + which)
    return pointer(address, STORAGE, ALIGNED) + fours(tl.load(job + FIRST), ALIGNED)


@triton.jit
def floats(job, column, ALIGNED: tl.constexpr):
    """Where the job's share of an accumulator starts."""
    return pointer(tl.load(job + column), FLOAT32, ALIGNED)


@triton.jit
def cut(job, part, height, width):
    """The slab, the band and the strip of a job's tile, and the number in the tensor of the slab's first row."""
    _, rows, middle, columns, _ = lengths(job)
    bands, strips = (rows + height - 1) // height, (columns + width - 1) // width
    slab = part // (bands * strips)
    return slab, part // strips % bands, part % strips, slab // middle * rows * middle + slab % middle


@triton.jit
def find_tile(job, part, ALIGNED: tl.constexpr):
    """The tile's slab, its rows as (start, end, step), and what `find_block` needs."""
    _, rows, middle, columns, _ = lengths(job)
    width = tl.load(job + WIDTH).to(tl.int32)
    slab, band, strip, first_number = cut(job, part, TILE // width, width)
    start, lane = band * (TILE // width), 4 * tl.arange(0, THREADS)[:, None]
    column = fours(strip * width + lane % width, True) + tl.arange(0, 4)[None, :]
    size = fours(tl.load(job + SIZE).to(tl.int32), ALIGNED)
    tile = (lane // width, first_number, middle, column, fours(columns, ALIGNED), size)
    return slab, start, tl.minimum(rows, start + TILE // width), 4 * THREADS // width, tile


@triton.jit
def find_block(tile, start, end, FORM: tl.constexpr):
    """From row `start`: the elements' places and mask, and their rows' numbers in the tensor and mask."""
    below, first_number, middle, column, columns, size = tile
    number, has_row = first_number + (start + below) * middle, start + below < end
    at = number * columns + column
    mask = has_row & (column < columns)
    if FORM == FLAT:
        mask &= at < size
    return at, mask, number, has_row
