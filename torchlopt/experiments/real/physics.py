"""A physics-informed network (Raissi, Perdikaris and Karniadakis 2019) for Burgers' equation.

u_t + u u_x = viscosity u_xx    for x in [-1, 1] and t in [0, 1], with u(x, 0) = -sin(pi x) and u(±1, t) = 0
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchlopt._checks import check_positive, check_sizes
from torchlopt._random import stream
from torchlopt.experiments.real.scored import ScoredTask
from torchlopt.tasks.models.networks import mlp

_TRAINING_POINTS, _VALIDATION_POINTS, _QUADRATURE_NODES = 10_000, 4096, 100


class _Residuals(nn.Module):
    """At each point (x, t): the error in the equation, at (x, 0), and at the nearer end at time t."""

    def __init__(self, hidden_sizes: Sequence[int], viscosity: float) -> None:
        super().__init__()
        self.u, self.viscosity = mlp([2, *hidden_sizes, 1], nn.Tanh), viscosity

    @torch.enable_grad()
    def forward(self, points: Tensor) -> Tensor:
        x, t = points.unbind(1)
        start, end = self.u(torch.stack([torch.cat([x, x.sign()]), torch.cat([0 * t, t])], 1))[:, 0].chunk(2)
        u = self.u(points := points.clone().requires_grad_())[:, 0]
        u_x, u_t = torch.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(1)
        u_xx = torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 0]
        return torch.stack([u_t + u * u_x - self.viscosity * u_xx, start + torch.sin(math.pi * x), end], 1)


def burgers_solution(points: Tensor, viscosity: float) -> Tensor:
    """Cole and Hopf's closed form, by Gauss-Hermite quadrature."""
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite.hermgauss(_QUADRATURE_NODES))
    x, t = points.double().split(1, 1)
    angles = math.pi * (x - (4 * viscosity * t).sqrt() * nodes)
    return -(angles.sin() * (weights.log() - angles.cos() / (2 * math.pi * viscosity)).softmax(1)).sum(1)


def burgers(hidden_sizes: Sequence[int] = (32, 32, 32), viscosity: float = 0.03, batch_size: int = 128) -> ScoredTask:
    """The loss is the mean squared residual. "solution_error" is the L2 error, relative to the solution's norm."""
    check_sizes("hidden_sizes", hidden_sizes)
    check_positive("viscosity", viscosity)
    points = torch.rand(_TRAINING_POINTS + _VALIDATION_POINTS, 2, generator=stream("collocation"))
    points[:, 0] = 2 * points[:, 0] - 1
    train, valid = points.tensor_split([_TRAINING_POINTS])
    exact = burgers_solution(valid, viscosity)

    def score(model: _Residuals) -> dict[str, Tensor]:
        there = valid.to(next(model.parameters()).device)
        error = (model.u(there)[:, 0].cpu() - exact).norm() / exact.norm()
        return {"valid_loss": model(there).detach().square().mean(), "solution_error": error}

    make = functools.partial(_Residuals, hidden_sizes, viscosity)
    return ScoredTask(make, F.mse_loss, (train, torch.zeros(len(train), 3)), batch_size, score, name="burgers_pinn")
