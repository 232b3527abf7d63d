# mypy: ignore-errors
"""How a Triton program finds its tensor, and reads and writes it. gpu.py makes the tables."""

import triton
import triton.language as tl

# The columns of the table of tensors.
PARAM, GRAD, MOMENTUM, RMS, OVER_X, OVER_Y, OUTPUT = map(tl.constexpr, range(7))
PARAM_STORAGE, GRAD_STORAGE, LR, WEIGHT_DECAY, TENSOR_COLUMNS = map(tl.constexpr, range(7, 12))
# The columns of the table of jobs.
TENSOR, PIECE, PARTICLE, FACTORING, OUTER, X, MIDDLE, Y, INNER, WHOLE_X, WHOLE_Y = map(tl.constexpr, range(11))
SUMS, MEANS, FIRST_TILE, TILE_COUNT, JOB_COLUMNS = map(tl.constexpr, range(11, 16))


@triton.jit
def find_task(tensors, jobs, tasks):
    """This program's rows in the two tables, and which part of the job it does."""
    task = tasks + 2 * tl.program_id(0)
    job = jobs + tl.load(task).to(tl.int64) * JOB_COLUMNS
    return tensors + tl.load(job + TENSOR) * TENSOR_COLUMNS, job, tl.load(task + 1)


@triton.jit
def lengths(job):
    """outer, x, middle, y and inner, as 32-bit integers, whose division is fast."""
    return (
        tl.load(job + OUTER).to(tl.int32),
        tl.load(job + X).to(tl.int32),
        tl.load(job + MIDDLE).to(tl.int32),
        tl.load(job + Y).to(tl.int32),
        tl.load(job + INNER).to(tl.int32),
    )


@triton.jit
def size_of(job):
    outer, x, middle, y, inner = lengths(job)
    return (outer * x * middle * y * inner).to(tl.int64)


@triton.jit
def floats(tensor, job, column: tl.constexpr, piece_size):
    """Where this job's share of a float32 array starts."""
    return tl.load(tensor + column).to(tl.pointer_type(tl.float32)) + tl.load(job + PIECE) * piece_size


@triton.jit
def setting(tensor, column: tl.constexpr):
    return tl.load(tensor + column).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def read(tensor, job, column: tl.constexpr, at, mask):
    """Elements of the parameter or the gradient, as float32."""
    address, storage = tl.load(tensor + column), tl.load(tensor + PARAM_STORAGE + column)
    at = tl.load(job + PIECE) * size_of(job) + at
    if storage == 0:
        values = tl.load(address.to(tl.pointer_type(tl.float32)) + at, mask, other=0.0)
    elif storage == 1:
        bits = tl.load(address.to(tl.pointer_type(tl.int16)) + at, mask, other=0)
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = tl.load(address.to(tl.pointer_type(tl.float16)) + at, mask, other=0.0).to(tl.float32)
    return values


@triton.jit
def write_param(tensor, job, at, values, mask):
    address, storage = tl.load(tensor + PARAM), tl.load(tensor + PARAM_STORAGE)
    at = tl.load(job + PIECE) * size_of(job) + at
    if storage == 0:
        tl.store(address.to(tl.pointer_type(tl.float32)) + at, values, mask)
    elif storage == 1:
        # Rounded to nearest even by hand, so that Triton's interpreter and a GPU run the same arithmetic.
        bits = values.to(tl.int32, bitcast=True)
        rounded = tl.where(values != values, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        tl.store(address.to(tl.pointer_type(tl.int16)) + at, rounded.to(tl.int16), mask)
    else:
        tl.store(address.to(tl.pointer_type(tl.float16)) + at, values.to(tl.float16), mask)
