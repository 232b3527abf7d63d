"""Train a network twice as wide as the one that the weights were meta-trained on, beside tuned Adam.

    python benchmarks/demo.py WEIGHTS

Adam's learning rate is tuned on the very seeds that are reported. The learned optimizer is not tuned.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import torchlopt
from torchlopt.experiments.loop import Training

STEPS = 100
SEEDS = range(1000, 1005)
LEARNING_RATES = (0.001, 0.003, 0.01, 0.015, 0.02, 0.03, 0.04, 0.06, 0.1)


def loss_curves(task: torchlopt.tasks.ModuleTask, build: Callable[..., torch.optim.Optimizer]) -> Tensor:
    """The training losses, of shape (seeds, steps)."""
    curves = []
    for seed in SEEDS:
        module = task.make_module(torch.Generator().manual_seed(seed))
        curves.append(Training(task, module, build(module.parameters()), None, seed).advance(STEPS))
    return torch.tensor(curves)


def plot(curves: dict[str, Tensor], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, losses in curves.items():
        axes.plot(losses.mean(0), label=f"{label}: mean {losses.mean():.3f}")
        axes.fill_between(range(STEPS), losses.amin(0), losses.amax(0), alpha=0.2, linewidth=0)
    axes.set(xlabel="step", ylabel="training loss", yscale="log", title=title)
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path)
    weights = parser.parse_args().weights
    task = torchlopt.tasks.image_mlp(torchlopt.tasks.load_digits(), hidden_sizes=[64], batch_size=64)
    learned = loss_curves(task, partial(torchlopt.LearnedOptimizer, weights=weights))
    adam = {lr: loss_curves(task, partial(torch.optim.Adam, lr=lr)) for lr in LEARNING_RATES}
    best = min(adam, key=lambda lr: float(adam[lr].mean()))
    print(f"A 64-64-10 network on digits: mean training loss over {STEPS} steps and {len(SEEDS)} seeds")
    for lr, losses in adam.items():
        print(f"  Adam, lr {lr:<7} {losses.mean():.4f}{'  (best)' if lr == best else ''}")
    change = float(learned.mean() / adam[best].mean()) - 1
    print(f"  learned          {learned.mean():.4f}  ({abs(change):.0%} {'lower' if change < 0 else 'higher'})")
    path = weights.with_name("comparison.png")
    title = f"64-64-10 on digits: mean and range of {len(SEEDS)} seeds"
    plot({f"Adam, best lr {best}": adam[best], "learned": learned}, title, path)
    print(f"Plot: {path}")


if __name__ == "__main__":
    main()
