# mypy: ignore-errors
"""The three passes as Triton programs. They use no atomics, so the order of every sum is fixed."""

import triton
import triton.language as tl

from torchlopt.learned.rules.elementwise.cuda.features import MOMENTA, VELO, at_least, clip, inputs, moving_average
from torchlopt.learned.rules.elementwise.cuda.memory import (
    FACTORING,
    FIRST_TILE,
    GRAD,
    JOB_COLUMNS,
    LR,
    MEANS,
    MOMENTUM,
    OUTPUT,
    OVER_X,
    OVER_Y,
    PARTICLE,
    RMS,
    SUMS,
    TENSOR,
    TILE_COUNT,
    WEIGHT_DECAY,
    WHOLE_X,
    WHOLE_Y,
    find_task,
    floats,
    lengths,
    read,
    setting,
    size_of,
    write_param,
)

# A program over elements does one TILE, a CHUNK at a time. One over a side does ENTRIES, TERMS of each sum at a time.
TILE, CHUNK, ENTRIES, TERMS = map(tl.constexpr, (8192, 256, 32, 64))
MOMENTS, ELEMENTS = tl.constexpr(39), tl.constexpr(30)


@triton.jit
def check_gradients(tensors, jobs, tiles, finite):
    tensor, job, part = find_task(tensors, jobs, tiles)
    at = part * TILE + tl.arange(0, TILE)
    g = read(tensor, job, GRAD, at, at < size_of(job))
    tl.store(finite, 0, ~(tl.sum(g * g) <= 3.4e38))


@triton.jit
def side_entries(job, part):
    """Whether this part is of over_x, its entries, the side's size, and where the side starts in the sums."""
    outer, x, middle, y, inner = lengths(job)
    size_x, size_y = outer * middle * y * inner, outer * x * middle * inner
    parts_x = (size_x + ENTRIES - 1) // ENTRIES
    is_x = part < parts_x
    entries = tl.where(is_x, part, part - parts_x) * ENTRIES + tl.arange(0, ENTRIES)
    return is_x, entries, tl.where(is_x, size_x, size_y).to(tl.int64), tl.load(job + SUMS) + tl.where(is_x, 0, size_x)


@triton.jit
def sum_side(tensors, jobs, sides, sums, grad_clip):
    tensor, job, part = find_task(tensors, jobs, sides)
    _, x, middle, y, inner = lengths(job)
    is_x, entries, size, offset = side_entries(job, part)
    length, stride = tl.where(is_x, x, y), tl.where(is_x, middle * y * inner, inner)
    first = entries // stride * length * stride + entries % stride
    total = tl.zeros((TERMS, ENTRIES), tl.float32)
    start = 0
    while start < length:
        terms = (start + tl.arange(0, TERMS))[:, None]
        g = clip(
            read(tensor, job, GRAD, first[None, :] + terms * stride, (terms < length) & (entries < size)[None, :]),
            grad_clip,
        )
        total += g * g
        start += TERMS
    tl.store(sums + offset + entries, tl.sum(total, 0), entries < size)


@triton.jit
def advance_side(tensors, jobs, sides, sums, decays, taken):
    tensor, job, part = find_task(tensors, jobs, sides)
    is_x, entries, size, offset = side_entries(job, part)
    whole = tl.load(job + tl.where(is_x, WHOLE_X, WHOLE_Y)).to(tl.float32)
    mean = tl.load(sums + offset + entries, entries < size, other=0.0) / whole + 1e-30
    averages = floats(tensor + tl.where(is_x, 0, OVER_Y - OVER_X), job, OVER_X, 3 * size) + entries
    for k in tl.static_range(3):
        decay = tl.load(decays + 7 * tl.load(job + PARTICLE) + 4 + k)
        moving_average(averages + k * size, mean, decay, entries < size, tl.load(taken) != 0, True)


@triton.jit
def average_side(tensors, jobs, tasks, means):
    """The mean of R along its factored axis. C has the same mean, which serves when R is spread over shards."""
    tensor, job, part = find_task(tensors, jobs, tasks)
    outer, x, middle, y, inner = lengths(job)
    is_x = tl.where(tl.load(job + FACTORING) == 1, y == tl.load(job + WHOLE_Y), x != tl.load(job + WHOLE_X))
    length, stride = tl.where(is_x, y, x), tl.where(is_x, inner, middle * inner)
    count, entries = outer * middle * inner, part * ENTRIES + tl.arange(0, ENTRIES)
    size = (count * length).to(tl.int64)
    first = floats(tensor + tl.where(is_x, 0, OVER_Y - OVER_X), job, OVER_X, 3 * size)
    first += entries // stride * length * stride + entries % stride
    for k in tl.static_range(3):
        total = tl.zeros((TERMS, ENTRIES), tl.float32)
        start = 0
        while start < length:
            terms = (start + tl.arange(0, TERMS))[:, None]
            total += tl.load(
                first[None, :] + k * size + terms * stride, (terms < length) & (entries < count)[None, :], other=0.0
            )
            start += TERMS
        tl.store(means + tl.load(job + MEANS) + k * count + entries, tl.sum(total, 0) / length, entries < count)


@triton.jit
def summarise(tensor, job, first, end, out):
    """VeLO's sums over the accumulators before this step, in float64, where a variance survives a large mean."""
    size = size_of(job)
    for k in tl.static_range(4):
        values = floats(tensor, job, MOMENTUM, 3 * size) + k * size if k < 3 else floats(tensor, job, RMS, size)
        total, squares, start = tl.zeros((CHUNK,), tl.float64), tl.zeros((CHUNK,), tl.float64), first
        while start < end:
            at = start + tl.arange(0, CHUNK)
            value = tl.load(values + at, at < end, other=0.0).to(tl.float64)
            total += value
            squares += value * value
            start += CHUNK
        tl.store(out + k, tl.sum(total))
        tl.store(out + 4 + k, tl.sum(squares))
    # No thread may overwrite an accumulator that another has yet to read.
    tl.debug_barrier()


@triton.jit
def accumulate(tensors, jobs, tiles, decays, means, taken, grad_clip, rms_eps, partials, KIND: tl.constexpr):
    COUNT: tl.constexpr = 8 if KIND == MOMENTA else (30 if KIND == VELO else 28)
    tensor, job, part = find_task(tensors, jobs, tiles)
    start, write = part * TILE, tl.load(taken) != 0
    end = tl.minimum(start + TILE, size_of(job).to(tl.int32))
    out = partials + tl.program_id(0).to(tl.int64) * MOMENTS
    tl.store(out + ELEMENTS, (end - start).to(tl.float64))
    if KIND == VELO:
        summarise(tensor, job, start, end, out + ELEMENTS + 1)
    sums = (tl.zeros((CHUNK,), tl.float32),)
    for _ in tl.static_range(COUNT - 1):
        sums = sums + (sums[0],)
    while start < end:
        at = start + tl.arange(0, CHUNK)
        found = inputs(tensor, job, decays, means, at, at < end, write, grad_clip, rms_eps, KIND, True)
        added = (sums[0] + found[0] * found[0],)
        for i in tl.static_range(1, COUNT):
            added = added + (sums[i] + tl.where(at < end, found[i] * found[i], 0.0),)
        sums = added
        start += CHUNK
    for i in tl.static_range(COUNT):
        tl.store(out + i, tl.sum(sums[i]).to(tl.float64))


@triton.jit
def join_tiles(jobs, partials, moments):
    number = tl.program_id(0).to(tl.int64)
    first, count = tl.load(jobs + number * JOB_COLUMNS + FIRST_TILE), tl.load(jobs + number * JOB_COLUMNS + TILE_COUNT)
    columns = tl.arange(0, 64)
    total = tl.zeros((ENTRIES, 64), tl.float64)
    start = 0
    while start < count:
        rows = (start + tl.arange(0, ENTRIES))[:, None]
        total += tl.load(
            partials + (first + rows) * MOMENTS + columns[None, :],
            (rows < count) & (columns < MOMENTS)[None, :],
            other=0.0,
        )
        start += ENTRIES
    tl.store(moments + number * MOMENTS + columns, tl.sum(total, 0), columns < MOMENTS)


@triton.jit
def run_network(
    found, weights, scales, COUNT: tl.constexpr, HIDDEN: tl.constexpr, LAYERS: tl.constexpr, WIDTH: tl.constexpr
):
    """The outputs d and a. Units past HIDDEN, up to the power of two WIDTH, have zero weights."""
    units = tl.arange(0, WIDTH)
    real = units < HIDDEN
    hidden = tl.load(weights + COUNT * HIDDEN + units, real, other=0.0)[None, :]
    for i in tl.static_range(COUNT):
        hidden = (
            hidden + found[i][:, None] * (scales[i] * tl.load(weights + i * HIDDEN + units, real, other=0.0))[None, :]
        )
    weights += (COUNT + 1) * HIDDEN
    for _ in tl.static_range(LAYERS - 1):
        hidden = at_least(hidden, 0.0)
        matrix = tl.load(weights + units[:, None] * HIDDEN + units[None, :], real[:, None] & real[None, :], other=0.0)
        if WIDTH >= 16:
            hidden = tl.dot(hidden, matrix, input_precision="ieee")
        else:
            hidden = tl.sum(hidden[:, :, None] * matrix[None, :, :], 1)
        hidden += tl.load(weights + HIDDEN * HIDDEN + units, real, other=0.0)[None, :]
        weights += (HIDDEN + 1) * HIDDEN
    hidden = at_least(hidden, 0.0)
    d = tl.sum(hidden * tl.load(weights + 2 * units, real, other=0.0)[None, :], 1) + tl.load(weights + 2 * HIDDEN)
    a = tl.sum(hidden * tl.load(weights + 2 * units + 1, real, other=0.0)[None, :], 1) + tl.load(
        weights + 2 * HIDDEN + 1
    )
    return d, a


@triton.jit(
    do_not_specialize=["networks_per_particle", "networks_per_tensor", "gains_per_particle", "gains_per_tensor"]
)
def apply(
    tensors, jobs, tiles, decays, means, taken, grad_clip, rms_eps, moments, norm_eps, exp_mult,
    networks, networks_per_particle, networks_per_tensor, gains, gains_per_particle, gains_per_tensor,
    KIND: tl.constexpr, HIDDEN: tl.constexpr, LAYERS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    COUNT: tl.constexpr = 8 if KIND == MOMENTA else (30 if KIND == VELO else 28)
    tensor, job, part = find_task(tensors, jobs, tiles)
    particle, number = tl.load(job + PARTICLE), tl.load(job + TENSOR)
    weights = networks + particle * networks_per_particle + number * networks_per_tensor
    gain = tl.load(gains + particle * gains_per_particle + number * gains_per_tensor)
    lr, weight_decay = setting(tensor, LR), setting(tensor, WEIGHT_DECAY)
    own = moments + tl.load(tiles + 2 * tl.program_id(0)).to(tl.int64) * MOMENTS
    elements = tl.load(own + ELEMENTS).to(tl.float32)
    scales = ()
    for i in tl.static_range(COUNT):
        scales = scales + (tl.rsqrt(norm_eps + tl.load(own + i).to(tl.float32) / elements),)
    start, write = part * TILE, (tl.load(taken) != 0) & (lr != 0)
    end = tl.minimum(start + TILE, size_of(job).to(tl.int32))
    while start < end:
        at = start + tl.arange(0, BLOCK)
        found = inputs(tensor, job, decays, means, at, at < end, write, grad_clip, rms_eps, KIND, False)
        d, a = run_network(found, weights, scales, COUNT, HIDDEN, LAYERS, WIDTH)
        update = -gain * d * tl.exp(exp_mult * a)
        # Threads that hold copies of an element must all have read it before one writes it.
        tl.debug_barrier()
        if tl.load(tensor + OUTPUT) != 0:
            tl.store(floats(tensor, job, OUTPUT, size_of(job)) + at, update, at < end)
        else:
            write_param(tensor, job, at, found[1] + lr * (update - weight_decay * found[1]), (at < end) & write)
        start += BLOCK
