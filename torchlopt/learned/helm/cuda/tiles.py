# mypy: ignore-errors
"""Whitening and stepping a tile in one program, so that its direction never reaches memory."""

import triton
import triton.language as tl

from torchlopt.learned.helm import tiles
from torchlopt.learned.helm.cuda import rows
from torchlopt.learned.helm.cuda.factors import PART, leading, product, root_at
from torchlopt.learned.helm.cuda.rows import CONTROLS_ROW, FACTOR_ROW, SLAB_ROW, length, task_of
from torchlopt.learned.kernels.cuda.memory import read

_CLIP, _MOST_COASTING = tl.constexpr(tiles.CLIP), tl.constexpr(tiles.MOST_COASTING)


@triton.jit
def _under_left_root(
    slab, addresses, own, counts, left, i, j, down, across, height,
    GRAD: tl.constexpr, MOMENTA: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """The point ahead under the left root, and whether the tile has a gradient."""
    BLOCK: tl.constexpr = i.shape[0]
    half, sizes = tl.zeros((BLOCK, BLOCK), tl.float32), tl.zeros((PART, BLOCK), tl.float32)
    for inner in range(0, height, PART):
        within = inner + tl.arange(0, PART)
        some = down * BLOCK + within[:, None]
        mask = rows.is_inside(slab, some, j, ALIGNED)
        grad = tl.load(own + rows.SCALE) * rows.gradient(slab, addresses, some, j, mask, GRAD, ALIGNED)
        sizes += tl.abs(grad)
        _, ahead = rows.advance_momentum(slab, own, counts, grad, some, j, across, mask, MOMENTA, ALIGNED)
        # Both roots would amplify its rounding to TF32, so what that drops gets a product of its own.
        root = root_at(left, i, within[None, :], ALIGNED)
        half = product(root, leading(ahead), product(root, ahead - leading(ahead), half))
    return half, tl.sum(sizes, keep_dims=True) > 0


@triton.jit
def _by_row(
    slab, addresses, own, counts, i, j, across, GRAD: tl.constexpr, MOMENTA: tl.constexpr, ALIGNED: tl.constexpr
):
    """The point ahead with each row scaled, and which rows have a gradient."""
    mask = rows.is_inside(slab, i, j, ALIGNED)
    grad = tl.load(own + rows.SCALE) * rows.gradient(slab, addresses, i, j, mask, GRAD, ALIGNED)
    is_active = tl.sum(tl.abs(grad), 1, keep_dims=True) > 0
    scales = rows.row_scales(slab, own, grad, i, across, i < length(slab, rows.ROWS, 1), True)
    return rows.advance_momentum(slab, own, counts, grad, i, j, across, mask, MOMENTA, ALIGNED)[1] * scales, is_active


@triton.jit
def _most_direction(
    slab, addresses, i, j, across, mask,
    PARAM: tl.constexpr, GRAD: tl.constexpr, MOMENTA: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    """It is less than the usual limit where the gradient is masked."""
    is_masked = rows.gradient(slab, addresses, i, j, mask, GRAD, ALIGNED) == 0
    most = tl.full(is_masked.shape, _CLIP, tl.float32)
    if tl.max(tl.where(is_masked & mask, 1, 0)) > 0:
        param = read(rows.params_at(slab, addresses, i, j, PARAM, ALIGNED), mask & rows.is_own(slab, i), PARAM)
        momentum = rows.momenta(slab, i, j, across, mask, MOMENTA, ALIGNED)
        coasting = tl.where(param == 0, 0.0, tl.minimum(tl.abs(momentum) * _MOST_COASTING, _CLIP))
        most = tl.where(is_masked, coasting, most)
    return most


@triton.jit
def move_tiles(
    tasks, slabs, addresses, controls, taken, step_sizes, counts, descents, factors, MOMENTA: tl.constexpr,
    PARAM: tl.constexpr, GRAD: tl.constexpr, ALIGNED: tl.constexpr, TALL: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Step one tile's momentum, and its parameter along the whitened and normalised direction."""
    number, part = task_of(tasks)
    slab = slabs + number * SLAB_ROW
    own = controls + tl.load(slab + rows.JOB) * CONTROLS_ROW
    if tl.load(taken) & (tl.load(own + rows.IS_TABLE) == 0):
        columns, every = rows.columns_in(slab, False), tl.arange(0, BLOCK)
        down, across = part // tl.cdiv(columns, BLOCK), part % tl.cdiv(columns, BLOCK)
        i, j = down * BLOCK + every[:, None], across * BLOCK + every[None, :]
        height = tl.minimum(length(slab, rows.ROWS, 1) - down * BLOCK, BLOCK)
        if TALL:
            half, is_active = _by_row(slab, addresses, own, counts, i, j, across, GRAD, MOMENTA, ALIGNED)
        else:
            left = factors + tl.load(slab + rows.LEFT) * FACTOR_ROW
            half, is_active = _under_left_root(
                slab, addresses, own, counts, left, i, j, down, across, height, GRAD, MOMENTA, ALIGNED
            )
        right, parts, squares = factors + tl.load(slab + rows.RIGHT) * FACTOR_ROW, (), 0.0
        for first in tl.static_range(0, BLOCK, PART):
            root = root_at(right, across * BLOCK + first + tl.arange(0, PART)[:, None], every[None, :], ALIGNED)
            parts = parts + (product(half, tl.trans(root)),)
            squares += tl.sum(parts[first // PART] * parts[first // PART])
        normaliser = tl.rsqrt(squares / (height * tl.minimum(columns - across * BLOCK, BLOCK)) + 1e-30)
        # What follows reads the momentum that other threads wrote.
        tl.debug_barrier()
        descent = 0.0
        for first in tl.static_range(0, BLOCK, PART):
            some = across * BLOCK + first + tl.arange(0, PART)[None, :]
            mask = rows.is_inside(slab, i, some, ALIGNED)
            most = _most_direction(slab, addresses, i, some, across, mask, PARAM, GRAD, MOMENTA, ALIGNED)
            direction = tl.minimum(tl.maximum(parts[first // PART] * normaliser, -most), most)
            direction = tl.where(is_active, direction, 0.0)
            rows.move(slab, addresses, own, step_sizes, counts, direction, is_active, i, some, mask, PARAM, ALIGNED)
            if across * BLOCK + first < length(slab, rows.SAMPLE, 1) * length(slab, rows.BANDS, 1):
                momentum = rows.momenta(slab, i, some, across, mask, MOMENTA, ALIGNED)
                descent += rows.descent_of(slab, direction, momentum, i, some)
        if across == 0:
            tl.store(descents + tl.load(slab + rows.DESCENT_SLOT) + down, descent)
