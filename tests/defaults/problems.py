"""Small problems, and loops that run each optimizer as its manual advises."""

import torch
import torch.nn.functional as F
from torch import nn

import torchlopt
from tests.helpers import randn, seeded

LOSSES = {F.mse_loss: "mse", F.cross_entropy: "cross_entropy"}
HELMS = "Helm", "plain Helm", "Helm with epochs"


def built(make, seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return make()


def mlp(inputs, outputs, width=32):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


class Formula(nn.Module):
    """`function(self, x)`, of named parameters and modules."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if torch.is_tensor(part) else part)

    def forward(self, x):
        return self.function(self, x)


def noise(*shape, seed=0):
    return randn(*shape, seed=seed, dtype=torch.float32)


def classes():
    x = noise(512, 16)
    return x, (x @ noise(16, 4, seed=1) + x[:, :4].square()).argmax(1)


def train(model, optimizer, x, y, steps, criterion=F.mse_loss, after_step=lambda step: None):
    """Gives the loss on all rows."""
    for step, rows in enumerate(torch.randint(len(x), (steps, 64), generator=seeded())):
        optimizer.zero_grad()
        criterion(model(x[rows]), y[rows]).backward()
        optimizer.step()
        after_step(step)
    return criterion(model(x), y).item()


def fit(kind, model, x, y, steps, criterion=F.mse_loss):
    """`kind` is one of `HELMS`, "KFAC with epochs", "KFAC", or AdamW's rate. The last two get a scheduler."""
    epochs = steps * 64 / len(x) if str(kind).endswith("with epochs") else None
    if kind == "KFAC with epochs":
        optimizer = torchlopt.KFAC(model, loss=LOSSES.get(criterion, "empirical"), num_steps=steps, epochs=epochs)
        return train(model, optimizer, x, y, steps, criterion)
    if kind in HELMS:
        optimizer = torchlopt.Helm(model, steps, epochs=epochs, fused=kind != "plain Helm")
        return train(model, optimizer, x, y, steps, criterion)
    if kind == "KFAC":
        optimizer = torchlopt.KFAC(model, loss=LOSSES.get(criterion, "empirical"))
    else:
        optimizer = torch.optim.AdamW(model.parameters(), kind, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min((t + 1) / (0.05 * steps), 1 - t / steps))
    return train(model, optimizer, x, y, steps, criterion, lambda _: schedule.step())
