"""The work on a tensor's elements. Each function takes any whole tiles of a stack of matrices, with their state.

A tile is whitened and normalised by itself, so a step needs no copy of the direction and no second pass.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchlopt.learned.rules.helm import whitening
from torchlopt.learned.rules.helm.controller import CLIP, moderate
from torchlopt.learned.rules.helm2.controller import Controls, Signals
from torchlopt.learned.rules.helm2.geometry import Geometry, Kind
from torchlopt.learned.tensorwise import State

# A row that is seldom seen takes up to this many times the step.
MOST_BOOST = 16


def sums_before(grad: Tensor, param: Tensor, state: State, geometry: Geometry) -> Tensor:
    """What `Means` are the means of."""
    watched = grad[..., : geometry.sample]
    terms = [grad.abs(), (watched == 0).to(grad.dtype), watched * state["trace"]]
    if geometry.kind is not Kind.TABLE:
        momentum = state["momentum"][..., : geometry.sample]
        terms += [watched * momentum, momentum.square(), moderate(param[..., : geometry.sample]).square()]
    return F.pad(torch.stack([term.sum() for term in terms]), (0, 6 - len(terms)))


def factors_rate(signals: Signals, controls: Controls) -> Tensor:
    """The factors take in each of the first 8 gradients, and then every 4th. For the others this is 0."""
    age, rate = signals.age, controls.moments_rate
    later = torch.where(age % 4 == 0, torch.maximum(4 * rate / (1 + 3 * rate), 4 / (age + 28)), 0)
    return torch.where(age < 8, torch.maximum(rate, 1 / (age + 1)), later) * (1 - signals.is_table)


def is_refresh_due(signals: Signals) -> Tensor:
    """Whether this step takes new inverse roots."""
    return ((signals.age < 3) | (signals.age == 4) | (signals.age % 8 == 0)) & (signals.is_table == 0)


def grams(grad: Tensor, state: State, geometry: Geometry, age: Tensor) -> State:
    """For each factor, the mean products of the scaled gradient under the other side's inverse root."""
    if geometry.kind is Kind.TALL:
        by_row = grad * _row_scales(grad, state, geometry, age)[1]
        return {"right": whitening.block_grams(by_row.mT, state["right"].shape[-1]) / geometry.rows}
    left, right = whitening.gram_sums(state["left"][1], state["right"][1], grad)
    return {"left": left / geometry.columns, "right": right / geometry.rows}


def moved(
    grad: Tensor, param: Tensor, state: State, geometry: Geometry, signals: Signals, controls: Controls
) -> tuple[Tensor, State, Tensor]:
    """For a scaled gradient: what to subtract, the entries that change, and each row's sum towards the slope."""
    kind, is_table, new = geometry.kind, signals.is_table > 0, {}
    momentum = ahead = grad
    if kind is not Kind.TABLE:
        momentum = torch.where(is_table, grad, torch.lerp(state["momentum"], grad, controls.momentum_rate))
        new["momentum"] = torch.where(is_table, state["momentum"], momentum)
        ahead = torch.lerp(momentum, grad, controls.lookahead)
    if kind is Kind.VECTOR:
        rate = torch.maximum(controls.moments_rate, 1 / (signals.age + 1))
        new["row_squares"] = torch.lerp(state["row_squares"], grad.square(), rate)
        direction, decay = ahead * (new["row_squares"] + controls.damping).rsqrt(), controls.decay
    else:
        if kind is Kind.MATRIX:
            direction, is_active = _normalised(
                whitening.whiten(state["left"][1], state["right"][1], ahead), grad, geometry
            )
        else:
            new["row_squares"], scales = _row_scales(grad, state, geometry, signals.age)
            direction, is_active = ahead * scales, _spread(_row_means(grad.abs(), geometry), grad, geometry) > 0
        if kind is Kind.TALL:
            whitened = _normalised(whitening.times(state["right"][1], direction.mT).mT, grad, geometry)[0]
            direction = torch.where(is_table, direction, whitened * is_active)
        decay = torch.where(is_active, controls.decay, controls.idle_decay)
    watched = direction[..., : geometry.sample]
    # Rising weights forget the past as a decay would, and leave idle rows untouched.
    new["trace"] = state["trace"] + (signals.age + 1) * controls.step * watched
    change = controls.step * (direction + decay * moderate(param))
    return change, new, (watched * momentum[..., : geometry.sample]).sum(-1)


def _row_scales(grad: Tensor, state: State, geometry: Geometry, age: Tensor) -> tuple[Tensor, Tensor]:
    """The new `row_squares`, and for each entry the inverse root of its row's mean square over the steps."""
    squares = _row_means(grad.square(), geometry)
    weighted = state["row_squares"] + (age + 1) * squares
    mean = torch.maximum(weighted * (2 / ((age + 1) * (age + 2))), squares / MOST_BOOST**2)
    return weighted, _spread((mean + 1e-20).rsqrt(), grad, geometry)


def _normalised(direction: Tensor, grad: Tensor, geometry: Geometry) -> tuple[Tensor, Tensor]:
    """Each tile at a mean square of 1, and whether it has a gradient. One that has none rests."""
    squares, sizes = (_tile_means(each, geometry) for each in (direction.square(), grad.abs()))
    scales = _spread((squares + 1e-30).rsqrt() * (sizes > 0), grad, geometry)
    return (direction * scales).clamp(-CLIP, CLIP), _spread(sizes > 0, grad, geometry)


def _row_means(values: Tensor, geometry: Geometry) -> Tensor:
    """Of each row of each tile."""
    length = values.shape[-1]
    block = min(geometry.block, length)
    lengths = (length - torch.arange(0, length, block, device=values.device)).clamp_max(block)
    padded = F.pad(values, (0, -length % block)) if length % block else values
    return padded.unflatten(-1, (-1, block)).sum(-1) / lengths


def _tile_means(values: Tensor, geometry: Geometry) -> Tensor:
    """Shaped as `_row_means`."""
    by_row = _row_means(values, geometry).mT
    return _spread(_row_means(by_row, geometry), by_row, geometry).mT


def _spread(means: Tensor, like: Tensor, geometry: Geometry) -> Tensor:
    """Each block's value for each of its entries, or in a form that broadcasts to that."""
    if means.shape[-1] == 1:
        return means
    return means.unsqueeze(-1).expand(*means.shape, geometry.block).flatten(-2)[..., : like.shape[-1]]
