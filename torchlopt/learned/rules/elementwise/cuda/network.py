# mypy: ignore-errors
"""The MLP at a block of elements. OWN is the number of inputs before the sides', and COUNT that of all.

Up to NARROW hidden units, each is a register of the element's thread. More go through the tensor cores, as three
TF32 products for each, which is about as exact as float32.
"""

import triton
import triton.language as tl

from torchlopt.learned.rules.elementwise.cuda.features import at_least, input_number, inputs, side_by_side
from torchlopt.learned.rules.elementwise.cuda.tiles import FLAT

NARROW, ELEMENTS = tl.constexpr(4), tl.constexpr(30)


@triton.jit
def normaliser(moments, number, norm_eps):
    return tl.rsqrt(norm_eps + tl.load(moments + number).to(tl.float32) / tl.load(moments + ELEMENTS).to(tl.float32))


@triton.jit
def add_input(units, value, row):
    """`units` plus `value` times a row of weights. The rows are read from the cache anew, which spares registers."""
    added = ()
    for unit in tl.static_range(len(units)):
        added = added + (units[unit] + value * tl.load(row + unit),)
    return added


@triton.jit
def biases(row, like, UNITS: tl.constexpr):
    units = ()
    for unit in tl.static_range(UNITS):
        units = units + (tl.broadcast_to(tl.load(row + unit), like.shape),)
    return units


@triton.jit
def narrow_layer(units, weights, OUTPUTS: tl.constexpr):
    outputs = biases(weights + len(units) * OUTPUTS, units[0], OUTPUTS)
    for unit in tl.static_range(len(units)):
        outputs = add_input(outputs, at_least(units[unit], 0.0), weights + unit * OUTPUTS)
    return outputs


@triton.jit
def begin_narrow(
    job, weights, moments, norm_eps, of_columns, like, OWN: tl.constexpr, COUNT: tl.constexpr, HIDDEN: tl.constexpr
):
    """For a whole tile: each input's normaliser and row of weights, and the first bias, with `of_columns` in it."""
    scales, rows = (), ()
    for i in tl.static_range(COUNT):
        number = i if i < OWN else input_number(job, i, OWN)
        scales = scales + (normaliser(moments, number, norm_eps),)
        rows = rows + (weights + number * HIDDEN,)
    bias = biases(weights + COUNT * HIDDEN, like, HIDDEN)
    for i in tl.static_range(len(of_columns)):
        bias = add_input(bias, of_columns[i] * scales[OWN + i + i // 3 * 3], rows[OWN + i + i // 3 * 3])
    return scales, rows, bias


@triton.jit
def run_narrow(found, begun, weights, OWN: tl.constexpr, LAYERS: tl.constexpr, FORM: tl.constexpr):
    """The outputs d and a."""
    scales, rows, bias = begun
    HIDDEN: tl.constexpr = len(bias)
    units = bias
    if FORM != FLAT:
        # Of a matrix, these are the same for a thread's four elements.
        of_rows = ()
        for _ in tl.static_range(HIDDEN):
            of_rows = of_rows + (0.0,)
        for i in tl.static_range(OWN + 3, OWN + 12):
            if (i - OWN) % 6 >= 3:
                of_rows = add_input(of_rows, found[i] * scales[i], rows[i])
        units = ()
        for unit in tl.static_range(HIDDEN):
            units = units + (bias[unit] + of_rows[unit],)
    for i in tl.static_range(len(found) if FORM == FLAT else OWN):
        units = add_input(units, found[i] * scales[i], rows[i])
    weights += (len(found) + 1) * HIDDEN
    for _ in tl.static_range(LAYERS - 1):
        units = narrow_layer(units, weights, HIDDEN)
        weights += (HIDDEN + 1) * HIDDEN
    return narrow_layer(units, weights, 2)


@triton.jit
def begin_wide(job, moments, norm_eps, OWN: tl.constexpr, COUNT: tl.constexpr):
    """For a whole tile: each input's row in the first matrix, and its normaliser, or 0 past the last input."""
    places = tl.arange(0, 16 if COUNT <= 16 else 32)[:, None]
    numbers = tl.minimum(input_number(job, places, OWN), COUNT - 1)
    return numbers, tl.where(places < COUNT, normaliser(moments, numbers, norm_eps), 0.0)


@triton.jit
def run_wide(
    values, rms_eps, begun, weights,
    KIND: tl.constexpr, HIDDEN: tl.constexpr, UNITS: tl.constexpr, LAYERS: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    """The outputs d and a. To fit in registers, a thread's four elements take turns, and UNITS go at a time."""
    GROUPS: tl.constexpr = (HIDDEN + UNITS - 1) // UNITS
    numbers, scales = begun
    lanes, units = tl.arange(0, 4)[None, :], tl.arange(0, UNITS)
    d = tl.full(values[0].shape, 0.0, tl.float32)
    a, lane = d, 0
    # Out of a `for` loop the compiler would hoist all the weights, into registers.
    while lane < 4:
        found = inputs(_of_lane(values, lane), rms_eps, KIND, FORM)
        x, layer, hidden = side_by_side(found, 4 if len(found) <= 16 else 5), weights + len(found) * HIDDEN, ()
        for group in tl.static_range(GROUPS):
            outputs = group * UNITS + units[None, :]
            matrix = scales * tl.load(weights + numbers * HIDDEN + outputs, outputs < HIDDEN, other=0.0)
            total = _add_product(tl.full((x.shape[0], UNITS), 0.0, tl.float32), x, matrix)
            hidden = hidden + (at_least(total + tl.load(layer + outputs, outputs < HIDDEN, other=0.0), 0.0),)
        layer += HIDDEN
        for _ in range(LAYERS - 1):
            hidden = _wide_layer(hidden, layer, HIDDEN, UNITS)
            layer += (HIDDEN + 1) * HIDDEN
        d = tl.where(lanes == lane, _output(hidden, layer, HIDDEN, UNITS), d)
        a = tl.where(lanes == lane, _output(hidden, layer + 1, HIDDEN, UNITS), a)
        lane += 1
    return d, a


@triton.jit
def _of_lane(values, lane):
    picked = ()
    for i in tl.static_range(len(values)):
        if values[i].shape[1] == 1:
            picked = picked + (values[i],)
        else:
            evens, odds = tl.split(tl.reshape(values[i], (values[i].shape[0], 1, 2, 2)))
            low, high = tl.split(tl.where(lane % 2 == 0, evens, odds))
            picked = picked + (tl.where(lane < 2, low, high),)
    return picked


@triton.jit
def _add_product(total, x, matrix):
    """Each side is split into the bits that TF32 holds and the rest. It takes fewer registers than "tf32x3"."""
    x_high = (x.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    high = (matrix.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    total = tl.dot(x - x_high, high, total, input_precision="tf32")
    total = tl.dot(x_high, high, total, input_precision="tf32")
    return tl.dot(x_high, matrix - high, total, input_precision="tf32")


@triton.jit
def _wide_layer(hidden, layer, HIDDEN: tl.constexpr, UNITS: tl.constexpr):
    units, stepped = tl.arange(0, UNITS), ()
    for group in tl.static_range(len(hidden)):
        outputs, total = group * UNITS + units[None, :], tl.full(hidden[0].shape, 0.0, tl.float32)
        for source in tl.static_range(len(hidden)):
            rows = source * UNITS + units[:, None]
            matrix = tl.load(layer + rows * HIDDEN + outputs, (rows < HIDDEN) & (outputs < HIDDEN), other=0.0)
            total = _add_product(total, hidden[source], matrix)
        bias = tl.load(layer + HIDDEN * HIDDEN + outputs, outputs < HIDDEN, other=0.0)
        stepped = stepped + (at_least(total + bias, 0.0),)
    return stepped


@triton.jit
def _output(hidden, column, HIDDEN: tl.constexpr, UNITS: tl.constexpr):
    total = tl.full(hidden[0].shape, 0.0, tl.float32)
    for group in tl.static_range(len(hidden)):
        units = group * UNITS + tl.arange(0, UNITS)[None, :]
        total += hidden[group] * tl.load(column + 2 * units, units < HIDDEN, other=0.0)
    return tl.sum(total, 1)[:, None] + tl.load(column + 2 * HIDDEN)
