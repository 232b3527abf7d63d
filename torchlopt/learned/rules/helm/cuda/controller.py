# mypy: ignore-errors
"""Helm's controller in three launches, with a lane for each tensor. ../controller.py is the same, and explains it."""

import triton
import triton.language as tl

from torchlopt.learned.rules.helm import controller
from torchlopt.learned.rules.helm.cuda import rows
from torchlopt.learned.rules.helm.cuda.network import bounded, column_of, network, tanh, toward
from torchlopt.learned.rules.helm.cuda.rows import SUMS_ROW

TENSORS_AT_ONCE, STEERED_AT_ONCE = tl.constexpr(128), tl.constexpr(16)
# What `observe` leaves of each tensor: its signals, the five inputs that are pooled, and its mean square.
AGE, FIRST_SQUARE, GRAD_SQUARE, SLOW_LOG, AGREEMENT, RUN_AGREEMENT, COSINE = map(tl.constexpr, range(7))
MOMENTUM_SQUARE, SLOPE, ALIGNMENT, SIGNAL_COUNT = map(tl.constexpr, range(7, 11))
POOLED, PARAM_SQUARE, OBSERVED_ROW = map(tl.constexpr, (5, 15, 16))
_OUTPUTS, _TINY = map(tl.constexpr, (controller.OUTPUTS, controller.TINY))
_REFRESH_EVERY = tl.constexpr(controller.REFRESH_EVERY)


@triton.jit
def _lanes(tensors, particle, first, tensor_count, COUNT: tl.constexpr):
    """Which lanes have a tensor; its place among all particles' tensors; its sides; and its signals."""
    exists = first + tl.arange(0, COUNT) < tensor_count
    # A spare lane repeats the last tensor, so that no load needs a mask.
    number = tl.minimum(first + tl.arange(0, COUNT), tensor_count - 1)
    tensor = tensors + number * rows.TENSOR_ROW
    height, columns = tl.load(tensor + rows.ROWS).to(tl.float32), tl.load(tensor + rows.COLUMNS).to(tl.float32)
    signals = tl.load(tensor + rows.SIGNALS).to(tl.pointer_type(tl.float32)) + particle * SIGNAL_COUNT
    return exists, particle * tensor_count + number, height, columns, signals


@rows.program
def observe(tensors, tensor_count, sums, horizons, observed, pooled_means, finite):
    """One program for each particle. It changes no state, since the step may yet be refused."""
    particle = tl.program_id(0).to(tl.int64)
    num_steps, inputs = tl.load(horizons + particle), tl.arange(0, 8)
    pooled_sums, failures = tl.zeros((8,), tl.float32), tl.zeros((TENSORS_AT_ONCE,), tl.int32)
    for first in range(0, tensor_count, TENSORS_AT_ONCE):
        exists, job, height, columns, old = _lanes(tensors, particle, first, tensor_count, TENSORS_AT_ONCE)
        total, whole = sums + job * SUMS_ROW, height * columns
        failures += tl.where(tl.load(total) <= 3.4028234e38, 0, 1)
        grad_mean, param_square = tl.load(total) / whole, tl.load(total + 1) / whole
        age, momentum_square = tl.load(old + AGE), tl.load(old + MOMENTUM_SQUARE)
        even = 1 / (age + 1)
        rate = tl.maximum(even, 0.1)
        grad_square = toward(tl.load(old + GRAD_SQUARE), grad_mean, rate)
        slope = tl.load(total + 3) / whole * tl.rsqrt(grad_square + _TINY)
        agreement = tanh(slope / (tl.abs(tl.load(old + SLOPE)) + 1e-6))
        cosine = tl.load(total + 2) / whole * tl.rsqrt(grad_mean + _TINY) * tl.rsqrt(momentum_square + 1e-12)
        first_square = tl.where(age == 0, param_square, tl.load(old + FIRST_SQUARE))
        slow_log = toward(tl.load(old + SLOW_LOG), tl.log(grad_square + _TINY), tl.maximum(even, 10 / (num_steps + 10)))
        run_agreement = toward(tl.load(old + RUN_AGREEMENT), agreement, even)
        agreement = toward(tl.load(old + AGREEMENT), agreement, rate)
        cosine = toward(tl.load(old + COSINE), cosine, rate)
        size = tl.where(height == 1, columns, tl.sqrt(whole))
        pooled = (
            bounded(0.5 * tl.log(first_square * size + 0.1) + 0.4, 2.0),
            3 * agreement,
            3 * run_agreement,
            bounded(0.5 * tl.log(10 * momentum_square + 1e-3), 1.5),
            bounded(tl.log(grad_square + _TINY) - slow_log, 1.5),
        )
        signals = (age, first_square, grad_square, slow_log, agreement, run_agreement, cosine)
        row = signals + (momentum_square, tl.load(old + SLOPE), tl.load(old + ALIGNMENT)) + pooled + (param_square,)
        for column in tl.static_range(OBSERVED_ROW):
            tl.store(observed + job * OBSERVED_ROW + column, row[column], exists)
        for column in tl.static_range(POOLED):
            pooled_sums += tl.where(inputs == column, tl.sum(tl.where(exists, pooled[column], 0.0)), 0.0)
    tl.store(pooled_means + particle * 8 + inputs, pooled_sums / tensor_count)
    tl.store(finite + particle, tl.sum(failures) == 0)


@rows.program
def steer(
    tensors, tensor_count, observed, pooled_means, counts, horizons, weights, weight_count, hidden_size, controls,
    HIDDEN: tl.constexpr,
):  # fmt: skip
    """Each tensor's row of controls."""
    programs = tl.cdiv(tensor_count, STEERED_AT_ONCE)
    particle, first = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs * STEERED_AT_ONCE
    exists, job, height, columns, _ = _lanes(tensors, particle, first, tensor_count, STEERED_AT_ONCE)
    own, count, each = observed + job * OBSERVED_ROW, tl.load(counts + particle), tl.zeros_like(height)
    num_steps, age, is_vector = tl.load(horizons + particle) + each, tl.load(own + AGE), height == 1
    size = tl.where(is_vector, columns, tl.sqrt(height * columns))
    progress = tl.minimum(count.to(tl.float32), num_steps - 1) / num_steps
    first_scale = 0.5 * tl.log(tl.load(own + FIRST_SQUARE) * size + 0.1)
    inputs = ()
    for place in tl.static_range(POOLED):
        inputs = inputs + (tl.load(own + SIGNAL_COUNT + place),)
    for place in tl.static_range(POOLED):
        inputs = inputs + (tl.load(pooled_means + particle * 8 + place) + each,)
    inputs = inputs + (
        2 * progress - 1,
        2 / (1 + 20 * progress),
        0.5 * tl.log(1.01 - progress) + 0.4,
        bounded(0.7 * tl.log(num_steps / 500), 2.0),
        20 / (10 + age),
        tl.where(is_vector, 1.0, -1.0),
        bounded(tl.log(size / 64), 1.5),
        tl.where(is_vector, 0.0, bounded(0.7 * tl.abs(tl.log(height / columns)), 2.0) - 1),
        bounded(0.5 * tl.log(tl.load(own + PARAM_SQUARE) * size + 0.1) - first_scale, 2.0),
        3 * tl.load(own + COSINE),
        3 * tl.load(own + ALIGNMENT) - 2,
    )
    out = network(weights + particle * weight_count, inputs, hidden_size, HIDDEN, _OUTPUTS)
    exponent = tl.where(is_vector, -0.5, -0.75) * tl.log(size / 64) - 0.25 * tl.log(num_steps / 1000)
    exponent += tl.where(is_vector, 0.0, 0.5 * inputs[0]) + column_of(out, 0)
    schedule = tl.minimum((age + 1) / (0.05 * num_steps), 1.0) * (1 - progress)
    row = controls + job * rows.CONTROLS_ROW
    tl.store(row + rows.STEP, tl.where(is_vector, 0.008, 0.0045) * schedule * tl.exp(exponent), exists)
    tl.store(row + rows.MOMENTUM_RATE, 1 / (1 + tl.exp(2 - column_of(out, 1))), exists)
    tl.store(row + rows.LOOKAHEAD, 1 / (1 + tl.exp(3 - 2 * column_of(out, 2))), exists)
    tl.store(row + rows.DECAY, 0.03 * tl.exp(tl.minimum(2 * column_of(out, 3), 4.0)), exists)
    tl.store(row + rows.MOMENTS_RATE, tl.maximum(1 / (1 + tl.exp(3 - column_of(out, 4))), 1 / (age + 1)), exists)
    tl.store(row + rows.DAMPING, 0.003 * tl.exp(2 * column_of(out, 5)), exists)
    tl.store(row + rows.SCALE, tl.rsqrt(tl.load(own + GRAD_SQUARE) + _TINY), exists)
    tl.store(row + rows.REFRESH, tl.where((age < _REFRESH_EVERY) | (count % _REFRESH_EVERY == 0), 1.0, 0.0), exists)


@rows.program
def remember(tensors, tensor_count, observed, squares, slopes, taken):
    """Write the signals of a step that was taken."""
    if tl.load(taken):
        programs = tl.cdiv(tensor_count, TENSORS_AT_ONCE)
        particle, first = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs * TENSORS_AT_ONCE
        exists, job, height, columns, signals = _lanes(tensors, particle, first, tensor_count, TENSORS_AT_ONCE)
        momentum_square = tl.load(squares + job * SUMS_ROW) / (height * columns)
        slope = tl.load(slopes + job * SUMS_ROW) / (height * columns)
        tl.store(signals + AGE, tl.load(observed + job * OBSERVED_ROW + AGE) + 1, exists)
        for column in tl.static_range(FIRST_SQUARE, MOMENTUM_SQUARE):
            tl.store(signals + column, tl.load(observed + job * OBSERVED_ROW + column), exists)
        tl.store(signals + MOMENTUM_SQUARE, momentum_square, exists)
        tl.store(signals + SLOPE, slope, exists)
        tl.store(signals + ALIGNMENT, slope * tl.rsqrt(momentum_square + 1e-12), exists)
