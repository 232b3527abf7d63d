# mypy: ignore-errors
"""Helm's products, a tile or a block to a program, on tensor cores. whitening.py is the same in torch.

Products over a gradient take TF32 inputs. The roots, whose iteration amplifies errors, split each input in two.
"""

import triton
import triton.language as tl

from torchlopt.learned.kernels.cuda.memory import read
from torchlopt.learned.rules.helm import whitening
from torchlopt.learned.rules.helm.cuda import rows, tables
from torchlopt.learned.rules.helm.cuda.rows import SUMS_ROW, elements, find_task, floats, in_memory, length

_SPAN = tl.constexpr(tables.SPAN)
_ITERATIONS = tl.constexpr(len(whitening.STRETCHES))


@triton.jit
def _product(left, right, total=None):
    return tl.dot(left, right, total, input_precision="tf32")


@triton.jit
def _block(side, width, block, BLOCK: tl.constexpr):
    """The places of one diagonal block in a factor's moments or roots, and which of them exist."""
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    return width.to(tl.int64) * (block * BLOCK) + (i * width + j), (block * BLOCK + i < side) & (j < width)


@triton.jit
def _factor(factor, column: tl.constexpr, offset, ALIGNED: tl.constexpr):
    """A factor's moments or roots, its length and its width."""
    width = length(factor, rows.WIDTH, 4 if ALIGNED else 1)
    return floats(factor, column, offset, ALIGNED), length(factor, rows.LENGTH, 1), width


@triton.jit
def _root(roots, side, width, block, BLOCK: tl.constexpr):
    at, mask = _block(side, width, block, BLOCK)
    return tl.load(roots + at, mask, other=0.0)


@triton.jit
def _gradient(piece, tensor, addresses, particle, GRAD: tl.constexpr, ALIGNED: tl.constexpr):
    exchanged = tl.load(piece + rows.EXCHANGED_GRAD)
    address = tl.where(exchanged != 0, exchanged, tl.load(addresses + 2 * tl.load(piece + rows.PIECE_TENSOR) + 1))
    return elements(address, particle * tl.load(tensor + rows.SIZE) + tl.load(piece + rows.GRAD_OFFSET), GRAD, ALIGNED)


@triton.jit
def _tile(tensor, height, columns, down, across, BLOCK: tl.constexpr, ALIGNED: tl.constexpr):
    """A tile's places in the state and in the gradient, and which of them exist."""
    i, j = down * BLOCK + tl.arange(0, BLOCK)[:, None], across * BLOCK + tl.arange(0, BLOCK)[None, :]
    at = i * columns + j
    return at, at if ALIGNED else in_memory(tensor, i, j), (i < height) & (j < columns)


@triton.jit
def _update_moments(
    factor, tensor, particle, block, sums, rate, keeps, trace, BLOCK: tl.constexpr, ALIGNED: tl.constexpr
):
    """Take one block's sums into its moments, and write their trace. A rank that `keeps` 0 leaves out their past."""
    offset = particle * tl.load(tensor + rows.FACTORS_STRIDE)
    moments, side, width = _factor(factor, rows.FACTOR_MOMENTS, offset, ALIGNED)
    at, mask = _block(side, width, block, BLOCK)
    terms = tl.load(tensor + tl.where(tl.load(factor + rows.IS_RIGHT) != 0, rows.ROWS, rows.COLUMNS)).to(tl.float32)
    old = keeps * tl.load(moments + at, mask, other=0.0)
    new = old + rate * (sums / terms - old)
    tl.store(moments + at, new, mask)
    is_diagonal = tl.arange(0, BLOCK)[:, None] == tl.arange(0, BLOCK)[None, :]
    own_trace = tl.sum(tl.where(is_diagonal, new, 0.0)) * tl.load(factor + rows.FACTOR_COUNTS).to(tl.float32)
    tl.store(trace + (tl.load(factor + rows.TRACE_SLOT) + block) * SUMS_ROW, own_trace)


@rows.program
def sum_grams(
    tensors, addresses, tasks, task_count, partials, slots, controls, tensor_count, taken, pieces, factors,
    grams, gram_floats, GRAD: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One block's sums of products over a span of tiles, each whitened on its other side."""
    if tl.load(taken):
        particle, job, part = find_task(tasks, task_count)
        piece, is_right = pieces + job // 2 * rows.PIECE_ROW, job % 2 == 1
        number = tl.load(piece + rows.PIECE_TENSOR)
        tensor = tensors + number * rows.TENSOR_ROW
        own = controls + (particle * tensor_count + number) * rows.CONTROLS_ROW
        factor = factors + tl.load(piece + tl.where(is_right, rows.RIGHT, rows.LEFT)) * rows.FACTOR_ROW
        other = factors + tl.load(piece + tl.where(is_right, rows.LEFT, rows.RIGHT)) * rows.FACTOR_ROW
        roots, side, width = _factor(other, rows.ROOTS, particle * tl.load(tensor + rows.FACTORS_STRIDE), ALIGNED)
        grads, scale = _gradient(piece, tensor, addresses, particle, GRAD, ALIGNED), tl.load(own + rows.SCALE)
        height, columns = length(piece, rows.PIECE_ROWS, 1), length(tensor, rows.COLUMNS, 8 if ALIGNED else 1)

        tiles = tl.cdiv(side, BLOCK)
        spans = tl.cdiv(tiles, _SPAN)
        block, span = part // spans, part % spans
        first = span * tl.cdiv(tiles, spans)
        last = tl.minimum(first + tl.cdiv(tiles, spans), tiles)
        sums = tl.zeros((BLOCK, BLOCK), tl.float32)
        if is_right:
            for down in range(first, last):
                _, stored, mask = _tile(tensor, height, columns, down, block, BLOCK, ALIGNED)
                grad = read(grads + stored, mask, GRAD)
                half = scale * _product(tl.trans(grad), tl.trans(_root(roots, side, width, down, BLOCK)))
                sums = _product(half, tl.trans(half), sums)
        else:
            for across in range(first, last):
                _, stored, mask = _tile(tensor, height, columns, block, across, BLOCK, ALIGNED)
                grad = read(grads + stored, mask, GRAD)
                half = scale * _product(grad, tl.trans(_root(roots, side, width, across, BLOCK)))
                sums = _product(half, tl.trans(half), sums)

        start = tl.load(factor + rows.PARTIALS)
        if start < 0:
            rate, trace = tl.load(own + rows.MOMENTS_RATE), partials + particle * slots * SUMS_ROW
            _update_moments(factor, tensor, particle, block, sums, rate, 1.0, trace, BLOCK, ALIGNED)
        else:
            own_side, own_width = length(factor, rows.LENGTH, 1), length(factor, rows.WIDTH, 1)
            at, exists = _block(own_side, own_width, block, BLOCK)
            before = span + tl.where(is_right, tl.load(piece + rows.FIRST_SPAN), 0)
            tl.store(grams + particle * gram_floats + start + before * own_side * own_width + at, sums, exists)


@rows.program
def join_grams(
    tensors, tasks, task_count, partials, slots, controls, tensor_count, taken, factors,
    grams, gram_floats, keeps_right, BLOCK: tl.constexpr,
):  # fmt: skip
    """Finish the blocks that several tasks or ranks have summed. Ranks add up the result even of a refused step."""
    particle, job, block = find_task(tasks, task_count)
    factor = factors + job * rows.FACTOR_ROW
    number, is_taken = tl.load(factor + rows.FACTOR_TENSOR), tl.load(taken)
    side, width = length(factor, rows.LENGTH, 1), length(factor, rows.WIDTH, 1)
    at, mask = _block(side, width, block, BLOCK)
    start = grams + particle * gram_floats + tl.load(factor + rows.PARTIALS)
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for _ in range(tl.where(is_taken, length(factor, rows.SPANS, 1), 0)):
        sums += tl.load(start + at, mask, other=0.0)
        start += side.to(tl.int64) * width
    rate = tl.load(controls + (particle * tensor_count + number) * rows.CONTROLS_ROW + rows.MOMENTS_RATE)
    keeps, trace = (
        tl.where(tl.load(factor + rows.IS_RIGHT) != 0, keeps_right, 1.0),
        partials + particle * slots * SUMS_ROW,
    )
    tensor = tensors + number * rows.TENSOR_ROW
    _update_moments(factor, tensor, particle, block, sums, tl.where(is_taken, rate, 0.0), keeps, trace, BLOCK, False)


@rows.program
def refresh_roots(
    tensors, tasks, task_count, controls, tensor_count, taken, factors, traces, stretches, BLOCK: tl.constexpr
):
    """Coupled Newton-Schulz iterations on one block, if they are due. The host need not know when."""
    particle, job, block = find_task(tasks, task_count)
    factor = factors + job * rows.FACTOR_ROW
    number = tl.load(factor + rows.FACTOR_TENSOR)
    own = controls + (particle * tensor_count + number) * rows.CONTROLS_ROW
    if tl.load(taken) & (tl.load(own + rows.REFRESH) != 0):
        tensor, is_right = tensors + number * rows.TENSOR_ROW, tl.load(factor + rows.IS_RIGHT)
        offset, damping = particle * tl.load(tensor + rows.FACTORS_STRIDE), tl.load(own + rows.DAMPING)
        moments, side, width = _factor(factor, rows.FACTOR_MOMENTS, offset, False)
        trace = tl.load(traces + (2 * (particle * tensor_count + number) + is_right) * SUMS_ROW)
        mean = trace / tl.load(tensor + tl.where(is_right != 0, rows.COLUMNS, rows.ROWS)).to(tl.float32)
        root = _root(moments, side, width, block, BLOCK) / (mean + 1e-20)
        is_diagonal = tl.arange(0, BLOCK)[:, None] == tl.arange(0, BLOCK)[None, :]
        bound = tl.sqrt(tl.sum(root * root)) + damping
        root = tl.where(is_diagonal, root + damping, root) / bound
        inverse = tl.where(is_diagonal, 1.0, 0.0)
        for turn in range(_ITERATIONS):
            stretch = tl.load(stretches + turn)
            correction = tl.dot(inverse, root, input_precision="tf32x3")
            correction = tl.where(is_diagonal, 1.5 * stretch, 0.0) - 0.5 * stretch * stretch * stretch * correction
            root = tl.dot(root, correction, input_precision="tf32x3")
            inverse = tl.dot(correction, inverse, input_precision="tf32x3")
        at, mask = _block(side, width, block, BLOCK)
        tl.store(floats(factor, rows.ROOTS, offset, False) + at, inverse * tl.rsqrt(bound), mask)


@rows.program
def whiten_tiles(
    tensors, addresses, tasks, task_count, partials, slots, controls, tensor_count, taken, pieces, factors,
    GRAD: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Step one tile's momentum, and write its direction before the normalisation."""
    if tl.load(taken):
        particle, job, part = find_task(tasks, task_count)
        piece = pieces + job * rows.PIECE_ROW
        number = tl.load(piece + rows.PIECE_TENSOR)
        tensor = tensors + number * rows.TENSOR_ROW
        own = controls + (particle * tensor_count + number) * rows.CONTROLS_ROW
        height, columns = length(piece, rows.PIECE_ROWS, 1), length(tensor, rows.COLUMNS, 8 if ALIGNED else 1)
        down, across = part // tl.cdiv(columns, BLOCK), part % tl.cdiv(columns, BLOCK)
        at, stored, mask = _tile(tensor, height, columns, down, across, BLOCK, ALIGNED)
        history, offset = 2 * particle * tl.load(tensor + rows.SIZE), particle * tl.load(tensor + rows.FACTORS_STRIDE)
        momenta = floats(piece, rows.PIECE_MOMENTUM, history, ALIGNED) + at
        grad = read(_gradient(piece, tensor, addresses, particle, GRAD, ALIGNED) + stored, mask, GRAD)
        momentum = tl.load(momenta, mask, other=0.0)
        roots, side, width = _factor(
            factors + tl.load(piece + rows.LEFT) * rows.FACTOR_ROW, rows.ROOTS, offset, ALIGNED
        )
        left = _root(roots, side, width, down, BLOCK)

        grad *= tl.load(own + rows.SCALE)
        momentum += tl.load(own + rows.MOMENTUM_RATE) * (grad - momentum)
        ahead = momentum + tl.load(own + rows.LOOKAHEAD) * (grad - momentum)
        tl.store(momenta, momentum, mask)
        slot = partials + (particle * slots + tl.load(piece + rows.PIECE_SLOT) + part) * SUMS_ROW
        counts = tl.load(piece + rows.PIECE_COUNTS).to(tl.float32)
        tl.store(slot, counts * tl.sum(momentum * momentum))

        # Both roots would amplify its rounding to TF32, so what that drops gets a product of its own.
        leading = (ahead.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
        roots, side, width = _factor(
            factors + tl.load(piece + rows.RIGHT) * rows.FACTOR_ROW, rows.ROOTS, offset, ALIGNED
        )
        directions, squares = floats(piece, rows.PIECE_DIRECTION, history, ALIGNED), 0.0
        # Half of the columns at a time, since on sm_80 a whole tile would spill registers.
        PART: tl.constexpr = BLOCK // 2 if BLOCK > 16 else BLOCK
        for first in tl.range(0, BLOCK, PART, num_stages=1):
            own_columns, within = across * BLOCK + first + tl.arange(0, PART), tl.arange(0, BLOCK)[None, :]
            root_rows = own_columns[:, None]
            right = tl.load(
                roots + root_rows.to(tl.int64) * width + within, (root_rows < side) & (within < width), other=0.0
            )
            half = _product(leading, tl.trans(right), _product(ahead - leading, tl.trans(right)))
            direction = _product(left, half)
            i, j = down * BLOCK + tl.arange(0, BLOCK)[:, None], own_columns[None, :]
            tl.store(directions + i * columns + j, direction, (i < height) & (j < columns))
            squares += tl.sum(direction * direction)
        tl.store(slot + 1, counts * squares)
