# mypy: ignore-errors
"""Whitening and stepping a tile in one program.

Between its phases the tile lies in the program's own scratch, which stays in the cache. Kept in registers it would
leave room for one program on a processor, and hold every load to the layout of the tensor cores.
"""

import triton
import triton.language as tl

from torchlopt.learned.helm import tiles
from torchlopt.learned.helm.cuda import rows
from torchlopt.learned.helm.cuda.factors import PART, leading, product, root_at
from torchlopt.learned.helm.cuda.rows import CONTROLS_ROW, FACTOR_ROW, SLAB_ROW, length
from torchlopt.learned.kernels.cuda.memory import read

_CLIP, _MOST_COASTING = tl.constexpr(tiles.CLIP), tl.constexpr(tiles.MOST_COASTING)


@triton.jit
def _zeros_in(grad, mask):
    return tl.sum(tl.where(mask & (grad == 0), 1, 0), 1)


@triton.jit
def _under_left_root(
    slab, addresses, own, counts, left, top, j, across, height,
    GRAD: tl.constexpr, MOMENTA: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The point ahead under the left root, and how many of the tile's gradients are 0."""
    half, zeros = tl.zeros((BLOCK, BLOCK), tl.float32), tl.zeros((PART,), tl.int32)
    for inner in range(0, height, PART):
        within = inner + tl.arange(0, PART)
        i = top + within[:, None]
        mask = rows.is_inside(slab, i, j, ALIGNED)
        root = root_at(left, top + tl.arange(0, BLOCK)[:, None], within[None, :], ALIGNED)
        grad = tl.load(own + rows.SCALE) * rows.gradient(slab, addresses, i, j, mask, GRAD, ALIGNED)
        _, ahead = rows.advance_momentum(slab, own, counts, grad, i, j, across, mask, MOMENTA, ALIGNED)
        zeros += _zeros_in(grad, mask)
        # Both roots would amplify its rounding to TF32, so what that drops gets a product of its own.
        half = product(root, leading(ahead), product(root, ahead - leading(ahead), half))
    return half, tl.sum(zeros)


@triton.jit
def _by_row(
    slab, addresses, own, counts, tile, top, j, across,
    GRAD: tl.constexpr, MOMENTA: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write the point ahead to `tile`, with each row scaled. Gives how many of its gradients are 0."""
    zeros = tl.zeros((PART,), tl.int32)
    for inner in range(0, BLOCK, PART):
        within = inner + tl.arange(0, PART)[:, None]
        i = top + within
        mask = rows.is_inside(slab, i, j, ALIGNED)
        grad = tl.load(own + rows.SCALE) * rows.gradient(slab, addresses, i, j, mask, GRAD, ALIGNED)
        _, ahead = rows.advance_momentum(slab, own, counts, grad, i, j, across, mask, MOMENTA, ALIGNED)
        zeros += _zeros_in(grad, mask)
        scales = rows.row_scales(slab, own, grad, i, across, i < length(slab, rows.ROWS, 1), True)
        tl.store(tile + within * BLOCK + tl.arange(0, BLOCK)[None, :], ahead * scales)
    return tl.sum(zeros)


@triton.jit
def _under_right_root(tile, right, across, width, ALIGNED: tl.constexpr, BLOCK: tl.constexpr):
    """Multiply `tile` by it, in place. Gives the sum of squares."""
    whitened, every = tl.zeros((BLOCK, BLOCK), tl.float32), tl.arange(0, BLOCK)
    tl.debug_barrier()
    for inner in range(0, width, PART):
        within = inner + tl.arange(0, PART)[None, :]
        root = root_at(right, across * BLOCK + every[:, None], within, ALIGNED)
        whitened = product(tl.load(tile + every[:, None] * BLOCK + within), tl.trans(root), whitened)
    tl.debug_barrier()
    tl.store(tile + every[:, None] * BLOCK + every[None, :], whitened)
    return tl.sum(whitened * whitened)


@triton.jit
def _where_masked(
    slab, addresses, own, direction, i, j, across, mask,
    PARAM: tl.constexpr, GRAD: tl.constexpr, MOMENTA: tl.constexpr, ALIGNED: tl.constexpr, TALL: tl.constexpr,
):  # fmt: skip
    """An entry with no gradient comes to rest, and such a row of a tall matrix rests at once."""
    grad = rows.gradient(slab, addresses, i, j, mask, GRAD, ALIGNED)
    param = read(rows.params_at(slab, addresses, i, j, PARAM, ALIGNED), mask & rows.is_own(slab, i), PARAM)
    coasting = tl.abs(rows.momenta(slab, i, j, across, mask, MOMENTA, ALIGNED)) * _MOST_COASTING
    most = tl.where(grad == 0, tl.where(param == 0, 0.0, coasting), _CLIP)
    if TALL:
        most = tl.where(tl.sum(tl.abs(grad * tl.load(own + rows.SCALE)), 1, keep_dims=True) > 0, most, 0.0)
    return tl.minimum(tl.maximum(direction, -most), most)


@triton.jit(do_not_specialize=["task_count"])
def move_tiles(
    tasks, task_count, slabs, addresses, controls, taken, step_sizes, counts, descents, factors, scratch,
    MOMENTA: tl.constexpr, PARAM: tl.constexpr, GRAD: tl.constexpr, ALIGNED: tl.constexpr, TALL: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Step each tile's momentum, and its parameter along the whitened and normalised direction."""
    tile, every = scratch + tl.program_id(0) * BLOCK * BLOCK, tl.arange(0, BLOCK)
    for task in tl.range(tl.program_id(0), task_count, tl.num_programs(0), num_stages=1, disable_licm=True):
        slab, part = slabs + tl.load(tasks + 2 * task) * SLAB_ROW, tl.load(tasks + 2 * task + 1)
        own = controls + tl.load(slab + rows.JOB) * CONTROLS_ROW
        if tl.load(taken) & (tl.load(own + rows.IS_TABLE) == 0):
            columns = rows.columns_in(slab, False)
            down, across = part // tl.cdiv(columns, BLOCK), part % tl.cdiv(columns, BLOCK)
            top, j = down * BLOCK, across * BLOCK + every[None, :]
            height = tl.minimum(length(slab, rows.ROWS, 1) - top, BLOCK)
            width = tl.minimum(columns - across * BLOCK, BLOCK)
            if TALL:
                zeros = _by_row(slab, addresses, own, counts, tile, top, j, across, GRAD, MOMENTA, ALIGNED, BLOCK)
            else:
                left = factors + tl.load(slab + rows.LEFT) * FACTOR_ROW
                half, zeros = _under_left_root(
                    slab, addresses, own, counts, left, top, j, across, height, GRAD, MOMENTA, ALIGNED, BLOCK
                )
                tl.store(tile + every[:, None] * BLOCK + every[None, :], half)
            right = factors + tl.load(slab + rows.RIGHT) * FACTOR_ROW
            squares = _under_right_root(tile, right, across, width, ALIGNED, BLOCK)
            is_active, descent = tl.full((1, 1), zeros, tl.int32) < height * width, 0.0
            normaliser = tl.where(is_active, tl.rsqrt(squares / (height * width) + 1e-30), 0.0)
            is_watched = across * BLOCK < length(slab, rows.SAMPLE, 1) * length(slab, rows.BANDS, 1)
            tl.debug_barrier()
            for inner in range(0, height, PART):
                within = inner + tl.arange(0, PART)[:, None]
                i = top + within
                mask = rows.is_inside(slab, i, j, ALIGNED)
                direction = tl.load(tile + within * BLOCK + every[None, :], mask, other=0.0) * normaliser
                direction = tl.minimum(tl.maximum(direction, -_CLIP), _CLIP)
                if zeros > 0:
                    direction = _where_masked(
                        slab, addresses, own, direction, i, j, across, mask, PARAM, GRAD, MOMENTA, ALIGNED, TALL
                    )
                rows.move(slab, addresses, own, step_sizes, counts, direction, is_active, i, j, mask, PARAM, ALIGNED)
                if is_watched:
                    momentum = rows.momenta(slab, i, j, across, mask, MOMENTA, ALIGNED)
                    descent += rows.watch(slab, own, direction, momentum, i, j, mask, ALIGNED)
            if across == 0:
                tl.store(descents + tl.load(slab + rows.DESCENT_SLOT) + down, descent)
            tl.debug_barrier()
