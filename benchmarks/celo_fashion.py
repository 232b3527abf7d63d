"""Celo's published weights, untuned, beside tuned AdamW: a 784-128-10 network on Fashion-MNIST.

python benchmarks/celo_fashion.py WEIGHTS       (Celo's theta.state, or the id amoudgl/celo)
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

import torchlopt
from torchlopt.experiments.loop import Training

STEPS, SEEDS = 2000, (0, 1, 2)
LEARNING_RATES = (1e-3, 3e-3, 6e-3, 1e-2, 2e-2)


def run(
    task: torchlopt.tasks.ModuleTask, build: Callable[..., torch.optim.Optimizer], seed: int
) -> tuple[float, float]:
    """The mean of the last 100 training losses, and the seconds."""
    module = task.make_module(torch.Generator().manual_seed(seed))
    optimizer = build(module.parameters())
    is_peer = isinstance(optimizer, torch.optim.AdamW)
    cosine = (lambda step: (1 + math.cos(math.pi * step / STEPS)) / 2) if is_peer else None
    start = time.perf_counter()
    losses = Training(task, module, optimizer, cosine, seed).advance(STEPS)
    return statistics.fmean(losses[-100:]), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    celo = partial(
        torchlopt.LearnedOptimizer, weights=torchlopt.learned.load(parser.parse_args().weights), num_steps=STEPS
    )
    task = torchlopt.tasks.image_mlp(torchlopt.tasks.load_fashion_mnist(), [128], batch_size=128)
    trials = {lr: run(task, partial(torch.optim.AdamW, lr=lr), SEEDS[0])[0] for lr in LEARNING_RATES}
    print("AdamW with cosine decay:", ", ".join(f"lr {lr}: {loss:.3f}" for lr, loss in trials.items()))
    builds = {"AdamW": partial(torch.optim.AdamW, lr=min(trials, key=trials.__getitem__)), "Celo": celo}
    results = [{name: run(task, build, seed) for name, build in builds.items()} for seed in SEEDS]  # type: ignore[arg-type]
    times = {name: statistics.median(result[name][1] for result in results) for name in builds}
    for name in builds:
        losses = ", ".join(f"{result[name][0]:.3f}" for result in results)
        print(f"{name:6} final losses {losses}; {times[name]:.2f} s, {times[name] / times['AdamW']:.2f}x AdamW's")


if __name__ == "__main__":
    main()
