"""The accumulators that per-element rules keep, and the inputs that their networks read.

An input is a tensor of shape (width, *shape), where an axis that it does not vary along has length 1.
The kernels compute the same inputs in the same order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeAlias

import torch
from torch import Tensor

from torchlopt import _cuda_graph
from torchlopt._precision import working_dtype
from torchlopt.learned.layout import axes_of_state, collapsed, factored_axes
from torchlopt.learned.rule import Shape

Accumulators: TypeAlias = dict[str, Tensor]

TIME_SCALES = (1, 3, 10, 30, 100, 300, 1_000, 3_000, 10_000, 30_000, 100_000)
# A vector of decays has this length: six momenta and a spare, or three momenta, `v` and three factored moments.
DECAY_COUNT = 7
# A parameter's entry of this size is a filler. The squares of 2**47 smaller ones still add up in float32.
EXTREME = 2.0**40


class Kind(IntEnum):
    """The sets of inputs, numbered as in the kernels."""

    MOMENTA = 0
    ADAFACTOR = 1
    VELO = 2


_OWN = {"g": 1, "p": 1, "m": 3, "v": 1, "m*r": 3, "r": 1, "g*F": 3, "M": 3}
_SIDES = {"R": 3, "C": 3, "rsqrt R": 3, "rsqrt C": 3}
_WIDTHS = {
    Kind.MOMENTA: {"g": 1, "p": 1, "m": 6},
    Kind.ADAFACTOR: _OWN | _SIDES,
    Kind.VELO: _OWN | {"clip g": 1, "g*r": 1} | _SIDES,
}


@dataclass(frozen=True)
class Features:
    """A set of inputs, with the constants in which the rules that share it differ."""

    kind: Kind
    grad_clip: float = math.inf
    rms_eps: float = 1e-6
    norm_eps: float = 1e-5

    @property
    def widths(self) -> dict[str, int]:
        """The inputs by name, in order."""
        return _WIDTHS[self.kind]

    @property
    def count(self) -> int:
        """How many numbers the network reads at each element."""
        return sum(self.widths.values())

    def in_our_order(self, matrix: Tensor, stored_order: Sequence[str]) -> Tensor:
        """Sort a first layer, whose rows are in a weight file's order."""
        blocks = dict(zip(stored_order, matrix.split([self.widths[name] for name in stored_order], -2), strict=True))
        return torch.cat([blocks[name] for name in self.widths], -2)

    def state_shapes(self, shape: Shape, axes: tuple[int, int] | None) -> dict[str, Shape]:
        """The accumulators of a tensor that is factored along `axes`."""
        if self.kind is Kind.MOMENTA:
            return {"momentum": (6, *shape)}
        shapes = {"momentum": (3, *shape), "rms": (1, *shape)}
        if axes is None:
            return {**shapes, "full": (3, *shape)}
        return {**shapes, "row": (3, *collapsed(shape, axes[0])), "column": (3, *collapsed(shape, axes[1]))}

    def init(self, param: Tensor, jax_layout: bool) -> Accumulators:
        """The accumulators before the first step."""
        shapes = self.state_shapes(
            tuple(param.shape), factored_axes(param.shape, jax_layout) if param.ndim > 1 else None
        )
        return {name: param.new_zeros(shape, dtype=working_dtype(param)) for name, shape in shapes.items()}

    def advance(
        self, grad: Tensor, param: Tensor, state: Accumulators, decays: Tensor
    ) -> tuple[list[Tensor], Accumulators]:
        """Step the accumulators, and return the inputs, not yet normalised, with them."""
        if state["momentum"].shape[1:] != param.shape:
            raise ValueError(
                f"The state does not belong to a parameter of shape {tuple(param.shape)}. "
                "Call init with these parameters."
            )
        g, p = grad.unsqueeze(0), param.unsqueeze(0)
        if self.kind is Kind.MOMENTA:
            m = ema(state["momentum"], g, decays[:6])
            return [g, p, m], {"momentum": m}
        if self.kind is Kind.VELO:
            g = g.clamp(-self.grad_clip, self.grad_clip)
        m, v = ema(state["momentum"], g, decays[:3]), ema(state["rms"], g.square(), decays[3:4])
        r = (v + self.rms_eps).rsqrt()
        row, column, factor, moments = _factored_moments(g, state, decays[4:])
        inputs = {"g": g, "p": p, "m": m, "v": v, "m*r": m * r, "r": r, "g*F": g * factor, "R": row, "C": column}
        inputs |= {"rsqrt R": (row + 1e-8).rsqrt(), "rsqrt C": (column + 1e-8).rsqrt()}
        # A division, since the derivative of rsqrt overflows float32 at a zero gradient.
        inputs["M"] = m * factor if param.ndim > 1 else m / (row if self.kind is Kind.VELO else row + 1e-6).sqrt()
        if self.kind is Kind.VELO:
            inputs |= {"clip g": g.clamp(-0.1, 0.1), "g*r": g * r}
        return [inputs[name] for name in self.widths], {"momentum": m, "rms": v, **moments}


def ema(average: Tensor, value: Tensor, decays: Tensor) -> Tensor:
    """Step moving averages that lie along the first axis, each with its own decay."""
    decays = decays.reshape(-1, *(1,) * (average.ndim - 1))
    return torch.addcmul((1 - decays) * value, decays, average)


def constants(values: Sequence[float], like: Tensor) -> Tensor:
    """A vector in the dtype and on the device of `like`. No GPU is waited for, and a CUDA graph can hold it."""
    if not like.is_cuda:
        return torch.tensor(values, dtype=like.dtype, device=like.device)
    vector = torch.empty(len(values), dtype=like.dtype, device=like.device)
    _cuda_graph.write_(vector, values)
    return vector


def moderate(param: Tensor) -> Tensor:
    """`param` less entries such as a mask's -inf, which are neither measured nor decayed."""
    return torch.where(param.abs() < EXTREME, param, 0)


def log_clip(x: Tensor) -> Tensor:
    """The logarithm of a statistic's size, between -5 and 5."""
    return (1e-8 + x.abs()).log().clamp(-5, 5)


def mean_and_variance(x: Tensor) -> Tensor:
    """Of all elements, as a vector of two."""
    mean = x.mean()
    return torch.stack([mean, (x - mean).square().mean()])


def normaliser(inputs: Tensor, eps: float) -> Tensor:
    """For each input, the factor that brings its mean square over the tensor to 1."""
    return (eps + inputs.reshape(len(inputs), -1).square().mean(1)).rsqrt()


def _factored_moments(g: Tensor, state: Accumulators, decays: Tensor) -> tuple[Tensor, Tensor, Tensor, Accumulators]:
    """Adafactor's R and C, the inverse root F of the second moment that they imply, and their state."""
    square = g.square() + 1e-30
    if g.ndim <= 2:
        full = ema(state["full"], square, decays)
        return full, full, _safe_rsqrt(full + 1e-9), {"full": full}
    longest, next_longest = axes_of_state(g.shape[1:], state["row"].shape[1:], state["column"].shape[1:])
    row = ema(state["row"], square.mean(longest + 1, keepdim=True), decays)
    column = ema(state["column"], square.mean(next_longest + 1, keepdim=True), decays)
    factor = _safe_rsqrt(row / (row.mean(next_longest + 1, keepdim=True) + 1e-9)) * _safe_rsqrt(column)
    return row, column, factor, {"row": row, "column": column}


def _safe_rsqrt(x: Tensor) -> Tensor:
    return x.clamp_min(1e-9).rsqrt()
