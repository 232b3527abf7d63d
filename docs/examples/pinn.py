"""A physics-informed network solves u'' = f on [0, 1] with u = 0 at both ends.

python docs/examples/pinn.py        writes pinn.png
"""

import math
from collections.abc import Callable

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn

import torchlopt

STEPS = 1000


def solution(x: Tensor) -> Tensor:
    return torch.sin(math.pi * x) + torch.sin(3 * math.pi * x) / 2


def source(x: Tensor) -> Tensor:
    return -(math.pi**2) * (torch.sin(math.pi * x) + 4.5 * torch.sin(3 * math.pi * x))


class Residuals(nn.Module):
    """K-FAC must see what the loss squares, so the derivatives are taken in here."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))

    def u(self, x: Tensor) -> Tensor:
        return x * (1 - x) * self.net(4 * x - 2)

    def forward(self, x: Tensor) -> Tensor:
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.u(x).sum(), x, create_graph=True)
        (bend,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return bend - source(x)


def solve(build: Callable[[nn.Module], torch.optim.Optimizer], x: Tensor) -> Tensor:
    torch.manual_seed(0)
    optimizer = build(model := Residuals())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(torch.linspace(0, 1, 64)[:, None]).square().mean().backward()
        optimizer.step()
        scheduler.step()
    return model.u(x).detach()


x = torch.linspace(0, 1, 200)[:, None]
found = {
    "K-FAC": solve(lambda model: torchlopt.KFAC(model, loss="mse"), x),
    "AdamW": solve(lambda model: torch.optim.AdamW(model.parameters(), 0.08), x),
}
errors = {name: float((u - solution(x)).norm() / solution(x).norm()) for name, u in found.items()}

figure, (left, right) = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
left.plot(x, solution(x), color="lightgrey", linewidth=6, label="Exact")
left.plot(x, found["K-FAC"], label="K-FAC")
for name, u in found.items():
    right.semilogy(x[1:-1], (u - solution(x)).abs()[1:-1], label=name)
    print(f"{name}: relative error {errors[name]:.1e}")
for axes, label in ((left, "u"), (right, "Absolute error")):
    axes.set(xlabel="x", ylabel=label)
    axes.legend()
figure.savefig("pinn.png")
