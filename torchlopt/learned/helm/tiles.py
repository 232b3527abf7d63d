"""The work on a tensor's elements. Each function takes any whole tiles of a stack of matrices, with their state.

Controls are single numbers, or one for each matrix. A tile is whitened and normalised by itself, so a step needs no
second pass. Operands are read late and dropped early, since at most four arrays of their size may exist at once.
"""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from torchlopt.learned.helm import whitening
from torchlopt.learned.helm.geometry import Geometry, Kind, by_tile
from torchlopt.learned.helm.records import Controls
from torchlopt.learned.tensorwise import State

# The direction is clipped at this many times its root mean square.
CLIP = 5.0
# Far above any trained weight, and low enough that a tensor's sum of squares stays finite.
EXTREME = 2.0**40
# A row that is seldom seen takes up to this many times the step.
MOST_BOOST = 16
# An entry with no gradient moves by at most this many times its momentum, and so comes to rest as under AdamW.
MOST_COASTING = 10
# Helm's own decay pulls no harder on larger entries than on one of this size, and a table's lets go of them.
MOST_DECAYED = 2


class Operands(Protocol):
    """Where the tiles and their state lie."""

    geometry: Geometry

    def read(self, name: str, columns: int | None = None) -> Tensor:
        """The first `columns` of "grad", "param" or an entry of the state. Of a factor, its inverse roots."""

    def scaled_grad(self, scale: Tensor) -> Tensor:
        """In memory of its own."""

    def write(self, name: str, value: Tensor) -> None:
        """Keep the new value of an entry of the state."""

    def spare(self, tensor: Tensor) -> Tensor | None:
        """The `out` of an operation that may overwrite `tensor`. Autograd needs None."""


def moderate(params: Tensor) -> Tensor:
    """`params` less entries such as a mask's -inf, which are neither measured nor decayed."""
    return (params - F.hardshrink(params, EXTREME)).nan_to_num(0, 0, 0)


def sums_before(tiles: Operands, rows: slice = slice(0, None)) -> Tensor:
    """Each matrix's part of the controller's `Sums`, over these rows."""
    geometry = tiles.geometry

    def watched(name: str) -> Tensor:
        values = tiles.read(name, geometry.sample if geometry.bands == 1 else None)
        return _watched(values[:, rows], geometry, rows.start)

    grad = tiles.read("grad")[:, rows]
    size, grad = grad.abs().sum((1, 2)), _watched(grad, geometry, rows.start)
    pairs = [(zeros := grad == 0, zeros), (grad, tiles.read("trace")[:, rows])]
    if geometry.kind is not Kind.TABLE:
        momentum, param = watched("momentum"), moderate(watched("param"))
        pairs += [(grad, momentum), (momentum, momentum), (param, param)]
    first, second = map(torch.stack, zip(*pairs, strict=True))
    sums = torch.cat([size[None], torch.mul(first, second, out=tiles.spare(first)).sum((2, 3))]).mT
    return F.pad(sums, (0, 3)) if geometry.kind is Kind.TABLE else sums


def grams(tiles: Operands, controls: Controls) -> State:
    """For each factor, the mean products of the scaled gradient under the other side's inverse root."""
    geometry, grad = tiles.geometry, tiles.scaled_grad(controls.scale)
    if geometry.kind is Kind.TALL:
        grad = _scale_rows(tiles, grad, _row_scales(tiles, grad, controls)[1])
        return {"right": whitening.block_grams(grad.mT, geometry.widths[1]) / geometry.rows}
    left, right = whitening.gram_sums(tiles.read("left"), tiles.read("right"), grad)
    return {"left": left / geometry.columns, "right": right / geometry.rows}


def compute_direction(tiles: Operands, controls: Controls) -> tuple[Tensor, Tensor]:
    """Step the state. Gives the direction, and for each watched entry its product with the momentum."""
    geometry = tiles.geometry
    if geometry.kind is Kind.VECTOR:
        direction, momentum = _entry_by_entry(tiles, controls)
    elif geometry.kind is Kind.TABLE:
        grad = tiles.scaled_grad(controls.scale)
        momentum, direction = _watched(grad, geometry).clone(), _row_by_row(tiles, grad, grad, controls)
    else:
        direction, momentum = _whitened(tiles, controls)
    watched, trace = _watched(direction, geometry), tiles.read("trace")
    tiles.write("trace", torch.addcmul(trace, controls.weight * controls.step, watched, out=tiles.spare(trace)))
    return direction, watched * momentum


def add_own_decay(tiles: Operands, direction: Tensor, param: Tensor, controls: Controls) -> Tensor:
    """The cautious form never works against the step. It sets in gradually, so that rounding cannot switch it."""
    kind, spare = tiles.geometry.kind, tiles.spare
    if kind is Kind.VECTOR:
        return direction
    decay = param.sign()
    decay = torch.clamp(torch.mul(decay, direction, out=spare(decay)), 0, 0.5, out=spare(decay))
    decay = torch.mul(decay, controls.cautious_decay, out=spare(decay))
    if kind is not Kind.MATRIX:
        size = param.abs()
        size = torch.clamp_min(size, MOST_DECAYED, out=spare(size))
        decay = torch.addcdiv(decay, controls.table_decay, size, value=MOST_DECAYED / 2, out=spare(decay))
        del size
    return torch.addcmul(direction, decay, param.clamp(-MOST_DECAYED, MOST_DECAYED), value=2, out=spare(direction))


def _advance_momentum(tiles: Operands, grad: Tensor, rate: Tensor) -> Tensor:
    momentum = tiles.read("momentum")
    tiles.write("momentum", momentum := torch.lerp(momentum, grad, rate, out=tiles.spare(momentum)))
    return momentum


def _entry_by_entry(tiles: Operands, controls: Controls) -> tuple[Tensor, Tensor]:
    grad = tiles.scaled_grad(controls.scale)
    momentum = _advance_momentum(tiles, grad, controls.momentum_rate)
    tiles.write("row_squares", squares := torch.lerp(tiles.read("row_squares"), grad.square(), controls.moments_rate))
    ahead = torch.lerp(momentum, grad, controls.lookahead, out=tiles.spare(grad))
    return torch.mul(ahead, (squares + controls.damping).rsqrt(), out=tiles.spare(ahead)), momentum


def _row_by_row(tiles: Operands, ahead: Tensor, grad: Tensor, controls: Controls) -> Tensor:
    squares, scales = _row_scales(tiles, grad, controls)
    tiles.write("row_squares", squares)
    return _scale_rows(tiles, ahead, scales)


def _whitened(tiles: Operands, controls: Controls) -> tuple[Tensor, Tensor]:
    """The direction, and the watched entries of the momentum."""
    geometry, spare, is_tall = tiles.geometry, tiles.spare, tiles.geometry.kind is Kind.TALL
    rate, lookahead = controls.momentum_rate, controls.lookahead
    if is_tall:
        # It may have turned out to be a table, which follows its gradient and leaves the momentum as it is.
        is_table = controls.is_table > 0
        rate, lookahead = rate * (1 - controls.is_table), torch.maximum(lookahead, controls.is_table)
    is_set = _is_set(tiles, tiles.read("param"), may_overwrite=False)
    grad = tiles.scaled_grad(controls.scale)
    momentum = _advance_momentum(tiles, grad, rate)
    direction, watched = torch.lerp(momentum, grad, lookahead), _watched(momentum, geometry)
    # Whitening spreads the step to entries whose gradient is masked. Those come to rest, and pruned ones stay 0.
    most = torch.abs(torch.mul(is_set, momentum, out=spare(is_set)), out=spare(is_set))
    watched = torch.where(is_table, _watched(grad, geometry), watched) if is_tall else watched.clone()
    del is_set, momentum
    direction = _row_by_row(tiles, direction, grad, controls) if is_tall else direction
    grad = _is_set(tiles, grad, may_overwrite=True)
    most = torch.add(grad, most, alpha=MOST_COASTING / CLIP, out=spare(most))
    most = torch.mul(torch.clamp_max(most, 1, out=spare(most)), CLIP, out=spare(most))
    active = by_tile(grad, geometry).sum(-1)
    del grad
    unwhitened = direction if is_tall else None
    direction = direction if is_tall else whitening.times(tiles.read("left"), direction)
    direction = whitening.times_right(direction, tiles.read("right"))
    direction = _scale_rows(tiles, direction, _normalisers(direction, active, geometry))
    direction = torch.clamp(direction, -most, most, out=spare(direction))
    if unwhitened is not None:
        direction = torch.where(is_table, unwhitened, direction, out=spare(direction))
    return direction, watched


def _is_set(tiles: Operands, values: Tensor, may_overwrite: bool) -> Tensor:
    """1 where they are not 0. On a CPU, arithmetic with booleans takes several times as long."""
    if (out := tiles.spare(values)) is None:
        return (values != 0).to(values.dtype)
    return torch.ne(values, 0, out=out if may_overwrite else torch.empty_like(values))


def _watched(values: Tensor, geometry: Geometry, first_row: int = 0) -> Tensor:
    """Each row's sample of the columns."""
    if geometry.bands == 1:
        return values[..., : geometry.sample]
    rows = torch.arange(first_row, first_row + values.shape[-2], device=values.device) % geometry.rows
    starts = (rows % geometry.block % geometry.bands * geometry.sample).clamp_max(geometry.columns - geometry.sample)
    columns = starts[:, None] + torch.arange(geometry.sample, device=values.device)
    return values.gather(-1, columns.expand(*values.shape[:-1], -1))


def _row_scales(tiles: Operands, grad: Tensor, controls: Controls) -> tuple[Tensor, Tensor]:
    """The new `row_squares`, and for each row of each tile the inverse root of its mean square over the steps."""
    squares = _row_squares(grad, tiles.geometry)
    weighted = torch.addcmul(tiles.read("row_squares"), controls.weight, squares)
    mean = torch.maximum(weighted * controls.inverse_total_weight, squares / MOST_BOOST**2)
    return weighted, (mean + 1e-20).rsqrt()


def _normalisers(direction: Tensor, active: Tensor, geometry: Geometry) -> Tensor:
    """For each row of each tile, what brings that tile to a mean square of 1.

    `active` counts each row's entries that have a gradient. With none a tile rests, and so does a tall matrix's row.
    """
    squares, counts = by_tile(torch.stack([_row_squares(direction, geometry).mT, active.mT]), geometry).sum(-1)
    scales = (squares / _lengths(direction, -2, geometry) + 1e-30).rsqrt() * counts.sign()
    scales = scales[..., None].expand(-1, -1, -1, geometry.block).flatten(-2)[..., : direction.shape[-2]].mT
    return scales * active.sign() if geometry.kind is Kind.TALL else scales


def _row_squares(values: Tensor, geometry: Geometry) -> Tensor:
    """The mean square of each row of each tile."""
    return torch.linalg.vector_norm(by_tile(values, geometry), dim=-1).square() / _lengths(values, -1, geometry)


def _scale_rows(tiles: Operands, values: Tensor, scales: Tensor) -> Tensor:
    """`scales` has an entry for each row of each tile."""
    rows = by_tile(values, tiles.geometry)
    return torch.mul(rows, scales[..., None], out=tiles.spare(rows)).flatten(-2)[..., : values.shape[-1]]


def _lengths(values: Tensor, axis: int, geometry: Geometry) -> Tensor | int:
    """Of the blocks along an axis."""
    block = min(geometry.block, length := values.shape[axis])
    return torch.arange(length, 0, -block, device=values.device).clamp_max(block) if length % block else block
