# mypy: ignore-errors
"""Helm's passes over elements, a chunk to a program, and the adding up of their sums. No sum uses atomics."""

import triton
import triton.language as tl

from torchlopt.learned.kernels.cuda.memory import read, write_rounded
from torchlopt.learned.rules.helm import controller
from torchlopt.learned.rules.helm.cuda import rows, tables
from torchlopt.learned.rules.helm.cuda.rows import SUMS_ROW, elements, find_task, floats, in_memory, length

_CHUNK, _CLIP, _EXTREME = map(tl.constexpr, (tables.CHUNK, controller.CLIP, controller.EXTREME))
_SLOTS_AT_ONCE = tl.constexpr(512)


@triton.jit
def _chunk(tensor, part, ALIGNED: tl.constexpr):
    """The size of the tensor; a chunk's places in its state and in its parameter; and which of them exist."""
    size, at = length(tensor, rows.SIZE, 8 if ALIGNED else 1), part * _CHUNK + tl.arange(0, _CHUNK)
    if ALIGNED:
        stored = at
    else:
        columns = length(tensor, rows.COLUMNS, 1)
        stored = in_memory(tensor, at // columns, at % columns)
    return size, at, stored, at < size


@triton.jit
def moderate(param):
    return tl.where(tl.abs(param) < _EXTREME, param, 0.0)


@rows.program
def measure(
    tensors,
    addresses,
    tasks,
    task_count,
    partials,
    slots,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    """The sums of `controller.Means`."""
    particle, number, part = find_task(tasks, task_count)
    tensor = tensors + number * rows.TENSOR_ROW
    size, at, stored, mask = _chunk(tensor, part, ALIGNED)
    param = read(elements(tl.load(addresses + 2 * number), particle * size, PARAM, ALIGNED) + stored, mask, PARAM)
    grad = read(elements(tl.load(addresses + 2 * number + 1), particle * size, GRAD, ALIGNED) + stored, mask, GRAD)
    momentum = tl.load(floats(tensor, rows.MOMENTUM, 2 * particle * size, ALIGNED) + at, mask, other=0.0)
    direction = tl.load(floats(tensor, rows.DIRECTION, 2 * particle * size, ALIGNED) + at, mask, other=0.0)
    param = moderate(param)
    slot = partials + (particle * slots + tl.load(tensor + rows.CHUNK_SLOT) + part) * SUMS_ROW
    tl.store(slot, tl.sum(grad * grad))
    tl.store(slot + 1, tl.sum(param * param))
    tl.store(slot + 2, tl.sum(grad * momentum))
    tl.store(slot + 3, tl.sum(grad * direction))


@rows.program
def whiten_vectors(
    tensors,
    addresses,
    tasks,
    task_count,
    partials,
    slots,
    controls,
    tensor_count,
    taken,
    GRAD: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    """Step the momentum and the second moments, and write the direction before its normalisation."""
    if tl.load(taken):
        particle, number, part = find_task(tasks, task_count)
        tensor = tensors + number * rows.TENSOR_ROW
        own = controls + (particle * tensor_count + number) * rows.CONTROLS_ROW
        size, at = length(tensor, rows.SIZE, 8 if ALIGNED else 1), part * _CHUNK + tl.arange(0, _CHUNK)
        mask = at < size
        momenta = floats(tensor, rows.MOMENTUM, 2 * particle * size, ALIGNED) + at
        second_moments = floats(tensor, rows.MOMENTS, particle * size, ALIGNED) + at
        grad = read(elements(tl.load(addresses + 2 * number + 1), particle * size, GRAD, ALIGNED) + at, mask, GRAD)
        momentum, moments = tl.load(momenta, mask, other=0.0), tl.load(second_moments, mask, other=0.0)
        grad *= tl.load(own + rows.SCALE)
        momentum += tl.load(own + rows.MOMENTUM_RATE) * (grad - momentum)
        moments += tl.load(own + rows.MOMENTS_RATE) * (grad * grad - moments)
        ahead = momentum + tl.load(own + rows.LOOKAHEAD) * (grad - momentum)
        direction = ahead * tl.rsqrt(moments + tl.load(own + rows.DAMPING))
        tl.store(momenta, momentum, mask)
        tl.store(second_moments, moments, mask)
        tl.store(floats(tensor, rows.DIRECTION, 2 * particle * size, ALIGNED) + at, direction, mask)
        slot = partials + (particle * slots + tl.load(tensor + rows.TILE_SLOT) + part) * SUMS_ROW
        tl.store(slot, tl.sum(momentum * momentum))
        tl.store(slot + 1, tl.sum(direction * direction))


@rows.program
def apply(
    tensors, addresses, tasks, task_count, partials, slots, controls, tensor_count, taken, squares, step_sizes, counts,
    PARAM: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """Normalise and clip the direction, step the parameter, and sum the direction times the momentum."""
    if tl.load(taken):
        particle, number, part = find_task(tasks, task_count)
        tensor, job = tensors + number * rows.TENSOR_ROW, particle * tensor_count + number
        size, at, stored, mask = _chunk(tensor, part, ALIGNED)
        directions = floats(tensor, rows.DIRECTION, 2 * particle * size, ALIGNED) + at
        params = elements(tl.load(addresses + 2 * number), particle * size, PARAM, ALIGNED) + stored
        direction, param = tl.load(directions, mask, other=0.0), read(params, mask, PARAM)
        momentum = tl.load(floats(tensor, rows.MOMENTUM, 2 * particle * size, ALIGNED) + at, mask, other=0.0)

        whole = (tl.load(tensor + rows.ROWS) * tl.load(tensor + rows.COLUMNS)).to(tl.float32)
        momentum_square = tl.load(squares + job * SUMS_ROW) / whole
        normaliser = tl.rsqrt(tl.load(squares + job * SUMS_ROW + 1) / whole + 1e-20)
        own, step_size = controls + job * rows.CONTROLS_ROW, step_sizes + 2 * tl.load(tensor + rows.GROUP)
        lr, weight_decay = tl.load(step_size).to(tl.float32), tl.load(step_size + 1).to(tl.float32)
        step = lr * tl.load(own + rows.STEP) * momentum_square / (momentum_square + 1e-3)
        decay = step * tl.load(own + rows.DECAY) + lr * weight_decay

        direction = tl.minimum(tl.maximum(direction * normaliser, -_CLIP), _CLIP)
        param -= step * direction + decay * moderate(param)
        tl.store(directions, direction, mask)
        write_rounded(params, param, mask, length(tensor, rows.FIRST, 1) + at, tl.load(counts + particle), PARAM)
        slot = partials + (particle * slots + tl.load(tensor + rows.CHUNK_SLOT) + part) * SUMS_ROW
        tl.store(slot, tl.sum(direction * momentum))


@rows.program
def add_up(partials, slots, bounds, stretch_count, totals, COLUMNS: tl.constexpr):
    """The totals of each stretch of slots. Columns that the last pass did not write hold leftovers."""
    particle, stretch = (tl.program_id(0) // stretch_count).to(tl.int64), tl.program_id(0) % stretch_count
    end, columns = tl.load(bounds + stretch + 1), tl.arange(0, COLUMNS)
    total = tl.zeros((_SLOTS_AT_ONCE, COLUMNS), tl.float32)
    for start in range(tl.load(bounds + stretch), end, _SLOTS_AT_ONCE):
        slot = start + tl.arange(0, _SLOTS_AT_ONCE)[:, None]
        total += tl.load(partials + (particle * slots + slot) * COLUMNS + columns[None, :], slot < end, other=0.0)
    tl.store(totals + tl.program_id(0).to(tl.int64) * COLUMNS + columns, tl.sum(total, 0))
