# mypy: ignore-errors
"""The controllers of velo.py. In torch, each of their many tiny operations would be a launch."""

import triton
import triton.language as tl

from torchlopt.learned.rules.elementwise.cuda.features import at_least, clip
from torchlopt.learned.rules.elementwise.cuda.network import ELEMENTS
from torchlopt.learned.rules.elementwise.cuda.programs import MOMENTS

COURSE = tl.constexpr(18)


@triton.jit
def _tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _loss_scale(loss_mean, scale, count, longest):
    """An average of the loss, its rate, and the share of it that this step fills. Those two are near 0."""
    exponent = -0.1 * tl.exp(-longest * scale / 9)
    return tl.load(loss_mean + scale), 1 - tl.exp(exponent), 1 - tl.exp((count + 1) * exponent)


@triton.jit
def read_course(loss_mean, loss_low, milestones, horizon, counts, losses, BUGGED: tl.constexpr):
    """32 lanes: nine features of progress, nine of the loss, and zeros. Then the loss's next averages and lows."""
    lanes = tl.arange(0, 32)
    scale = tl.minimum(tl.maximum(lanes - 9, 0), 9)
    count, num_steps, loss = tl.load(counts).to(tl.float64), tl.load(horizon).to(tl.float64), tl.load(losses)
    longest = 0 * num_steps if BUGGED else tl.log(num_steps / 10)
    mean, rate, filled = _loss_scale(loss_mean, scale, count, longest)
    next_mean, next_rate, next_filled = _loss_scale(loss_mean, tl.minimum(scale + 1, 9), count, longest)
    top = tl.where(count == 0, loss, tl.max(mean / filled))
    capped = tl.where(top == 0, loss, tl.minimum(loss, 2 * tl.abs(top)))
    mean = (mean + rate * (capped - mean)).to(tl.float32)
    next_mean = (next_mean + next_rate * (capped - next_mean)).to(tl.float32)
    level, next_level = (mean / filled).to(tl.float32), (next_mean / next_filled).to(tl.float32)
    low = tl.minimum(tl.load(loss_low + scale), level)
    trend = clip((level - low) / at_least(next_level - low, 1e-8) - 1, 1.0)
    progress = _tanh(10 * ((count / num_steps).to(tl.float32) - tl.load(milestones + tl.minimum(lanes, 8))))
    return tl.where(lanes < 9, progress, tl.where(lanes < COURSE, tl.where(count < 2, 0.0, trend), 0.0)), mean, low


@triton.jit
def store_losses(loss_mean, loss_low, mean, low):
    scale = tl.arange(0, 32) - 9
    # Every thread must have read the old values.
    tl.debug_barrier()
    tl.store(loss_mean + scale, mean, (scale >= 0) & (scale < 10))
    tl.store(loss_low + scale, low, (scale >= 0) & (scale < 10))


@triton.jit
def _product(x, matrix, INPUTS: tl.constexpr, STRIDE: tl.constexpr, SIZE: tl.constexpr, UNITS: tl.constexpr):
    rows, units = tl.arange(0, x.shape[0])[:, None], tl.arange(0, UNITS)[None, :]
    return tl.sum(x[:, None] * tl.load(matrix + rows * STRIDE + units, (rows < INPUTS) & (units < SIZE), other=0.0), 0)


@triton.jit(do_not_specialize=["tensors"])
def steer_celo(
    weights, loss_mean, loss_low, lstm, gains, horizon, milestones, counts, losses, moments, taken, tensors, step_mult,
    SIZE: tl.constexpr, UNITS: tl.constexpr, BUGGED: tl.constexpr,
):  # fmt: skip
    """One program. `weights` packs linear_1, linear_2, the LSTM's gates and step_size."""
    if tl.load(taken) == 0:
        return
    course, mean, low = read_course(loss_mean, loss_low, milestones, horizon, counts, losses, BUGGED)
    units = tl.arange(0, UNITS)
    is_real = units < SIZE
    x = tl.full((UNITS,), 0.0, tl.float32)
    for _ in tl.static_range(2):
        x = at_least(x, 0.0) + _product(course, weights, COURSE, SIZE, SIZE, UNITS)
        x += tl.load(weights + COURSE * SIZE + units, is_real, other=0.0)
        weights += (COURSE + 1) * SIZE
    hidden, cell = tl.load(lstm + units, is_real, other=0.0), tl.load(lstm + SIZE + units, is_real, other=0.0)
    gates = ()
    for gate in tl.static_range(4):
        own = weights + gate * SIZE
        total = _product(x, own, SIZE, 4 * SIZE, SIZE, UNITS) + tl.load(
            own + 8 * SIZE * SIZE + units, is_real, other=0.0
        )
        gates = gates + (total + _product(hidden, own + 4 * SIZE * SIZE, SIZE, 4 * SIZE, SIZE, UNITS),)
    cell = tl.sigmoid(gates[2] + 1) * cell + tl.sigmoid(gates[0]) * _tanh(gates[1])
    hidden = tl.sigmoid(gates[3]) * _tanh(cell)
    store_losses(loss_mean, loss_low, mean, low)
    tl.store(lstm + units, hidden, is_real)
    tl.store(lstm + SIZE + units, cell, is_real)
    weights += (2 * SIZE + 1) * 4 * SIZE
    gain = (
        0.1
        * step_mult
        * tl.exp(tl.sum(hidden * tl.load(weights + units, is_real, other=0.0)) + tl.load(weights + SIZE))
    )
    start = 0
    while start < tensors:
        places = start + tl.arange(0, 256)
        row = moments + tl.minimum(places, tensors - 1) * MOMENTS
        mean_square = (tl.load(row + 1) / tl.load(row + ELEMENTS)).to(tl.float32)
        tl.store(gains + places, gain * tl.sqrt(mean_square + 1e-9), places < tensors)
        start += 256
