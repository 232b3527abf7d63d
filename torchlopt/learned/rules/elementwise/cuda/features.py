# mypy: ignore-errors
"""The network's inputs for a block of elements, in the order of features.py.

After the elements' own inputs come twelve of the sides: R, C, and the inverse root of each. Here a side is over_x
or over_y, and `input_number` says which of R and C that is.
"""

import triton
import triton.language as tl

from torchlopt.learned.rules import features
from torchlopt.learned.rules.elementwise import operands
from torchlopt.learned.rules.elementwise.cuda.tiles import (
    FACTORING,
    FLAT,
    MEANS,
    MOMENTUM,
    OVER_X,
    OVER_Y,
    PERIODIC,
    RMS,
    SIZE,
    floats,
    fours,
    lengths,
)

MOMENTA, VELO = tl.constexpr(int(features.Kind.MOMENTA)), tl.constexpr(int(features.Kind.VELO))
LONGEST_IS_Y, _EXTREME = tl.constexpr(operands.LONGEST_IS_Y), tl.constexpr(features.EXTREME)


@triton.jit
def clip(x, bound):
    return tl.clamp(x, -bound, bound, tl.PropagateNan.ALL)


@triton.jit
def at_least(x, bound):
    return tl.maximum(x, bound, tl.PropagateNan.ALL)


@triton.jit
def moderate(param):
    return tl.where(tl.abs(param) < _EXTREME, param, 0.0)


@triton.jit
def side_by_side(columns, LEVELS: tl.constexpr):
    """Up to 2**LEVELS columns of shape (n, 1) as one matrix, with zeros for the missing."""
    zeros = tl.full(columns[0].shape, 0.0, tl.float32)
    for _ in tl.static_range(len(columns), 1 << LEVELS):
        columns = columns + (zeros,)
    for level in tl.static_range(LEVELS - 1, -1, -1):
        pairs = ()
        for i in tl.static_range(1 << level):
            pairs = pairs + (tl.join(columns[i], columns[i + (1 << level)]),)
        columns = pairs
    return tl.reshape(columns[0], (zeros.shape[0], 1 << LEVELS))


@triton.jit
def input_number(job, place, OWN: tl.constexpr):
    """The number in the network of the input that is at `place` here."""
    is_swapped = (tl.load(job + FACTORING) == LONGEST_IS_Y) & (place >= OWN) & (place < OWN + 12)
    return place + tl.where(is_swapped, tl.where((place - OWN) % 6 < 3, 3, -3), 0)


@triton.jit
def find_averages(job, KIND: tl.constexpr, FORM: tl.constexpr, ALIGNED: tl.constexpr):
    """Where the accumulators as large as the tensor start, in the order of their decays."""
    size, momentum, starts = fours(tl.load(job + SIZE), ALIGNED), floats(job, MOMENTUM, ALIGNED), ()
    for k in tl.static_range(6 if KIND == MOMENTA else 3):
        starts = starts + (momentum + k * size,)
    if KIND != MOMENTA:
        starts = starts + (floats(job, RMS, ALIGNED),)
        if FORM == FLAT:
            full = floats(job, OVER_X, ALIGNED)
            starts = starts + (full, full + size, full + 2 * size)
    return starts


@triton.jit
def find_sides(job, means, slab, tile, FORM: tl.constexpr, ALIGNED: tl.constexpr):
    """A tile's values of over_x, the scales of both sides' shares of F, and where over_y lies."""
    slabs, rows, _, _, inner = lengths(job)
    column, columns = tile[3], tile[4]
    position = column % inner if FORM == PERIODIC else 0
    over_x, is_swapped = floats(job, OVER_X, ALIGNED), tl.load(job + FACTORING) == LONGEST_IS_Y
    xs, x_scales, y_scales = (), (), ()
    for k in tl.static_range(3):
        line = (k * slabs + slab).to(tl.int64)
        xs = xs + (tl.load(over_x + line * columns + column, column < columns, other=1.0),)
        # R's share is taken relative to its mean.
        scale = 1 / (tl.load(means + tl.load(job + MEANS) + line * inner + position) + 1e-9)
        x_scales = x_scales + (tl.where(is_swapped, 1.0, scale),)
        y_scales = y_scales + (tl.where(is_swapped, scale, 1.0),)
    x_shares = ()
    for k in tl.static_range(3):
        x_shares = x_shares + (tl.rsqrt(at_least(xs[k] * x_scales[k], 1e-9)),)
    return xs, x_shares, y_scales, floats(job, OVER_Y, False) + position, inner, (slabs * rows * inner).to(tl.int64)


@triton.jit
def read_sides(sides, number, has_row):
    """For a block: over_x, over_y and F, for each of three decays."""
    xs, x_shares, y_scales, over_y, inner, size = sides
    ys, factors = (), ()
    for k in tl.static_range(3):
        y = tl.load(over_y + k * size + number * inner, has_row, other=1.0)
        ys = ys + (y,)
        factors = factors + (x_shares[k] * tl.rsqrt(at_least(y * y_scales[k], 1e-9)),)
    return xs + ys + factors


@triton.jit
def with_roots(side):
    return (side[0], side[1], side[2], tl.rsqrt(side[0] + 1e-8), tl.rsqrt(side[1] + 1e-8), tl.rsqrt(side[2] + 1e-8))


@triton.jit
def inputs(values, rms_eps, KIND: tl.constexpr, FORM: tl.constexpr):
    """All the inputs, from g, p, the stepped averages, and then what `read_sides` gives if there are sides."""
    found = values
    if KIND != MOMENTA:
        g, r = values[0], tl.rsqrt(values[5] + rms_eps)
        xs = (values[6], values[7], values[8])
        ys, scaled_grads, scaled_momenta = (), (), ()
        for k in tl.static_range(3):
            if FORM == FLAT:
                ys = ys + (xs[k],)
                scaled_grads = scaled_grads + (g * tl.rsqrt(xs[k] + 1e-9),)
                # The floor, below any real value, keeps masked elements at 0.
                root = tl.rsqrt(at_least(xs[k], 2e-38) if KIND == VELO else xs[k] + 1e-6)
                scaled_momenta = scaled_momenta + (values[2 + k] * root,)
            else:
                ys = ys + (values[9 + k],)
                scaled_grads = scaled_grads + (g * values[12 + k],)
                scaled_momenta = scaled_momenta + (values[2 + k] * values[12 + k],)
        found = (
            g,
            values[1],
            values[2],
            values[3],
            values[4],
            values[5],
            values[2] * r,
            values[3] * r,
            values[4] * r,
            r,
        )
        found = found + scaled_grads + scaled_momenta
        if KIND == VELO:
            found = found + (clip(g, 0.1), g * r)
        x, y = with_roots(xs), with_roots(ys)
        found = found + xs + ys + (x[3], x[4], x[5], y[3], y[4], y[5])
    return found
