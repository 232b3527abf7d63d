"""Fitting made-up functions: on any scale, with little or no noise, and from a differential equation."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchlopt._checks import check_count, check_positive, check_sizes
from torchlopt._random import stream
from torchlopt.experiments.real.tokens import task_of
from torchlopt.tasks import ModuleTask
from torchlopt.tasks.models.losses import mean_of_terms
from torchlopt.tasks.models.networks import mlp

_VALID_ROWS, _DIFFUSIVITY = 2048, 0.05


def curve(
    inputs: int = 2,
    hidden_sizes: Sequence[int] = (32, 32),
    rows: int = 512,
    batch_size: int | None = 32,
    noise: float = 0.0,
    input_scale: float = 1.0,
    target_scale: float = 1.0,
) -> ModuleTask:
    """A tanh network fits a smooth function. With no hidden layer, a line fits a line.

    A `batch_size` of None takes all rows in each step. Neither the inputs nor the targets are centred.
    """
    check_count("rows", rows)
    check_sizes("hidden_sizes", hidden_sizes)
    key = stream("curve")
    x = torch.randn(rows * (1 + math.ceil(_VALID_ROWS / rows)), inputs, generator=key)
    first, second = (x @ F.normalize(torch.randn(inputs, 2, generator=key), dim=0)).split(1, 1)
    y = ((2 * first).sin() * second.cos() + first / 2 if hidden_sizes else first) + 1
    x, y = input_scale * (x + 1), target_scale * (y + noise * torch.randn(y.shape, generator=key))
    if batch_size is None:
        x, y, rows, batch_size = x.unflatten(0, (-1, rows)), y.unflatten(0, (-1, rows)), 1, 1
    make = functools.partial(mlp, [inputs, *hidden_sizes, 1], nn.Tanh)
    return task_of(make, F.mse_loss, {"input": x, "labels": y}, batch_size, "curve", rows)


def heat_equation(width: int = 24, layers: int = 2, frequency: float = 1.0, batch_size: int = 48) -> ModuleTask:
    """A physics-informed network solves u_t = 0.05 u_xx on [-1, 1], from a sine of this `frequency`."""
    check_count("width", width)
    check_count("layers", layers)
    check_positive("frequency", frequency)
    points = torch.rand(8192, 2, generator=stream("heat")) * torch.tensor([2, 1]) - torch.tensor([1, 0])
    make = functools.partial(_HeatResiduals, [2, *[width] * layers], frequency)
    return task_of(make, mean_of_terms, {"points": points}, batch_size, "heat_equation")


class _HeatResiduals(nn.Module):
    """The derivatives are carried forward by hand, since `vmap` cannot batch calls of autograd."""

    def __init__(self, sizes: list[int], frequency: float) -> None:
        super().__init__()
        self.hidden: Any = nn.ModuleList(map(nn.Linear, sizes, sizes[1:]))
        self.head, self.wavenumber = nn.Linear(sizes[-1], 1), math.pi * frequency

    def forward(self, points: Tensor) -> Tensor:
        x, t = points.unbind(1)
        zero, one = torch.zeros_like(x), torch.ones_like(x)
        # The points, their starts and their nearer ends. Then the points' derivatives by x, by t, and twice by x.
        pairs = (x, t), (x, zero), (x.sign(), t), (one, zero), (zero, one), (zero, zero)
        values = torch.stack([torch.stack(pair, 1) for pair in pairs])
        for layer in self.hidden:
            sums, by_x, by_t, twice = F.linear(values, layer.weight).split([3, 1, 1, 1])
            units = (sums + layer.bias).tanh()
            slope = 1 - units[:1] ** 2
            values = torch.cat([units, slope * by_x, slope * by_t, slope * (twice - 2 * units[:1] * by_x**2)])
        _, start, end, _, u_t, u_xx = F.linear(values, self.head.weight)[..., 0]
        start, end = start + self.head.bias - (self.wavenumber * x).sin(), end + self.head.bias
        return torch.stack([u_t - _DIFFUSIVITY * u_xx, start, end]).square()
