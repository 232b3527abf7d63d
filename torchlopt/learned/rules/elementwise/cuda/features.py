# mypy: ignore-errors
"""The network's inputs for a block of elements, in Triton, in the order of features.py."""

import triton
import triton.language as tl

from torchlopt.learned.rules.elementwise.cuda.memory import (
    FACTORING,
    GRAD,
    MEANS,
    MOMENTUM,
    OVER_X,
    OVER_Y,
    PARAM,
    PARTICLE,
    RMS,
    floats,
    lengths,
    read,
    size_of,
)

MOMENTA, VELO = tl.constexpr(0), tl.constexpr(2)


@triton.jit
def clip(x, bound):
    """Unlike tl.minimum, comparisons keep a NaN."""
    return tl.where(x > bound, bound, tl.where(x < -bound, -bound, x))


@triton.jit
def at_least(x, bound):
    return tl.where(x < bound, bound, x)


@triton.jit
def moving_average(pointers, value, decay, mask, write, ADVANCE: tl.constexpr):
    average = tl.load(pointers, mask, other=0.0)
    if ADVANCE:
        average = decay * average + (1 - decay) * value
        # Threads that hold copies of an element must all have read it before one writes it.
        tl.debug_barrier()
        tl.store(pointers, average, mask & write)
    return average


@triton.jit
def factored_inputs(tensor, job, means, decays, k, at, mask, write, g, m, KIND: tl.constexpr, ADVANCE: tl.constexpr):
    """R, C, g * F and M for the k-th decay."""
    outer, x, middle, y, inner = lengths(job)
    factoring = tl.load(job + FACTORING)
    if factoring == 0:
        full = floats(tensor, job, OVER_X, 3 * size_of(job)) + k * size_of(job)
        row = moving_average(full + at, g * g + 1e-30, tl.load(decays + 4 + k), mask, write, ADVANCE)
        column = row
        factor = tl.rsqrt(row + 1e-9)
        scaled_momentum = m * tl.rsqrt(tl.where(mask, row, 1.0) + (0.0 if KIND == VELO else 1e-6))
    else:
        columns, slabs = y * inner, outer * middle
        row_number, position = at // columns, at % inner
        slab = row_number // (x * middle) * middle + row_number % middle
        size_x, size_y = (slabs * columns).to(tl.int64), (slabs * x * inner).to(tl.int64)
        over_x = tl.load(
            floats(tensor, job, OVER_X, 3 * size_x) + k * size_x + slab * columns + at % columns, mask, other=1.0
        )
        over_y = tl.load(
            floats(tensor, job, OVER_Y, 3 * size_y) + k * size_y + row_number * inner + position, mask, other=1.0
        )
        mean = tl.load(means + tl.load(job + MEANS) + (k * slabs + slab) * inner + position, mask, other=1.0)
        row = tl.where(factoring == 1, over_x, over_y)
        column = tl.where(factoring == 1, over_y, over_x)
        factor = tl.rsqrt(at_least(row / (mean + 1e-9), 1e-9)) * tl.rsqrt(at_least(column, 1e-9))
        scaled_momentum = m * factor
    return row, column, g * factor, scaled_momentum


@triton.jit
def inputs(
    tensor, job, all_decays, means, at, mask, write, grad_clip, rms_eps, KIND: tl.constexpr, ADVANCE: tl.constexpr
):
    """A tuple of the inputs. With ADVANCE the accumulators are stepped, and stored if `write`."""
    size, decays = size_of(job), all_decays + 7 * tl.load(job + PARTICLE)
    g, p = read(tensor, job, GRAD, at, mask), read(tensor, job, PARAM, at, mask)
    if KIND == MOMENTA:
        momenta = floats(tensor, job, MOMENTUM, 6 * size) + at
        found = (g, p)
        for k in tl.static_range(6):
            found = found + (moving_average(momenta + k * size, g, tl.load(decays + k), mask, write, ADVANCE),)
    else:
        g = clip(g, grad_clip)
        momenta = floats(tensor, job, MOMENTUM, 3 * size) + at
        m0 = moving_average(momenta, g, tl.load(decays), mask, write, ADVANCE)
        m1 = moving_average(momenta + size, g, tl.load(decays + 1), mask, write, ADVANCE)
        m2 = moving_average(momenta + 2 * size, g, tl.load(decays + 2), mask, write, ADVANCE)
        v = moving_average(floats(tensor, job, RMS, size) + at, g * g, tl.load(decays + 3), mask, write, ADVANCE)
        r = tl.rsqrt(v + rms_eps)
        r0, c0, gf0, mf0 = factored_inputs(tensor, job, means, decays, 0, at, mask, write, g, m0, KIND, ADVANCE)
        r1, c1, gf1, mf1 = factored_inputs(tensor, job, means, decays, 1, at, mask, write, g, m1, KIND, ADVANCE)
        r2, c2, gf2, mf2 = factored_inputs(tensor, job, means, decays, 2, at, mask, write, g, m2, KIND, ADVANCE)
        found = (g, p, m0, m1, m2, v, m0 * r, m1 * r, m2 * r, r, gf0, gf1, gf2, mf0, mf1, mf2)
        if KIND == VELO:
            found = found + (clip(g, 0.1), g * r)
        sides = (r0, r1, r2, c0, c1, c2)
        found = found + sides
        for i in tl.static_range(6):
            found = found + (tl.rsqrt(sides[i] + 1e-8),)
    return found
