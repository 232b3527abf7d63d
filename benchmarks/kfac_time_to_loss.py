"""How soon K-FAC, with its defaults, reaches the training loss that tuned AdamW has after three minutes.

    python benchmarks/kfac_time_to_loss.py [--tasks autoencoder convnet transformer] [--out outputs/kfac_time]

AdamW has four trials on seed 0. The two then race on three other seeds, in turns of a few seconds, so that a machine
whose speed drifts treats both alike. A run has one thread, and its clock is that thread's CPU time. Finished runs are
kept in `--out`, and are not repeated.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import torchlopt
from torchlopt import tasks
from torchlopt.tasks.models.losses import DECLARATIONS

BUDGET, CHECK_EVERY = 180, 6
RACE_SEEDS = (1, 2, 3)
CHECK_BATCHES = {"autoencoder": 4, "convnet": 32, "transformer": 16}
TASKS: dict[str, Callable[[], tasks.ModuleTask]] = {
    "autoencoder": lambda: tasks.image_autoencoder(tasks.load_fashion_mnist()),
    "convnet": lambda: tasks.image_convnet(tasks.load_fashion_mnist()),
    "transformer": lambda: tasks.char_transformer(tasks.load_python_docs()),
}
ADAMW_RATES = {
    "autoencoder": (5e-4, 1e-3, 2e-3, 4e-3),
    "convnet": (1e-3, 3e-3, 1e-2, 3e-2),
    "transformer": (3e-3, 7e-3, 1.5e-2, 3e-2),
}


class Check(NamedTuple):
    seconds: float
    steps: int
    loss: float
    valid_loss: float | None


def train(name: str, adamw_lr: float | None, seed: int) -> Iterator[Check]:
    """With K-FAC, unless AdamW has a rate. That rises over the first 2% of the time, and then falls linearly to 0."""
    task = TASKS[name]()
    model, key = task.make_module(torch.Generator().manual_seed(seed)), torch.Generator().manual_seed(seed + 100)
    optimizer: torch.optim.Optimizer = (
        torch.optim.AdamW(model.parameters(), adamw_lr, fused=True)
        if adamw_lr
        else torchlopt.KFAC(model, **DECLARATIONS[task.loss_fn])
    )

    @torch.no_grad()
    def loss_on(split: Any) -> float:
        fixed = torch.Generator().manual_seed(99)
        batches = (split(fixed) for _ in range(CHECK_BATCHES[name]))
        loss = statistics.fmean(float(task._loss_of(model, (x, y))) for x, y in batches)
        return loss if math.isfinite(loss) else math.inf

    peak, seconds, steps = optimizer.param_groups[0]["lr"], 0.0, 0
    for until in range(CHECK_EVERY, BUDGET + 1, CHECK_EVERY):
        start = time.thread_time() - seconds
        while seconds < until:
            optimizer.param_groups[0]["lr"] = peak * min(0.01 + 50 * seconds / BUDGET, 1 - seconds / BUDGET)
            x, y = task.datasets.train(key)
            optimizer.zero_grad()
            task._loss_of(model, (x, y)).backward()
            optimizer.step()
            seconds, steps = time.thread_time() - start, steps + 1
        valid_loss = loss_on(task.datasets.outer_valid) if until == BUDGET else None
        yield Check(seconds, steps, loss_on(task.datasets.train), valid_loss)


def in_turns(out: Path, name: str, rates: list[float | None], seed: int) -> list[list[Check]]:
    if not (path := out / f"{name} {rates} {seed}.json").exists():
        turns = list(zip(*(train(name, lr, seed) for lr in rates), strict=True))
        path.write_text(json.dumps(list(zip(*turns, strict=True))))
    return [[Check(*check) for check in curve] for curve in json.loads(path.read_text())]


def compare(out: Path, name: str, lr: float | None) -> None:
    lr = lr or min(ADAMW_RATES[name], key=lambda rate: in_turns(out, name, [rate], 0)[0][-1].loss)
    for seed in RACE_SEEDS:
        theirs, ours = in_turns(out, name, [lr, None], seed)
        target = min(theirs, key=lambda check: check.loss)
        arrival = next((check for check in ours if check.loss <= target.loss), None)
        ends = (
            f"{each.loss:.4g}, validation {each.valid_loss:.4g}, {each.steps} steps" for each in (theirs[-1], ours[-1])
        )
        outcome = f"{target.seconds / arrival.seconds:.2f} times sooner" if arrival else "never"
        print(name, f"seed {seed}", "AdamW at {}: {} | K-FAC: {}".format(lr, *ends), outcome, sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--out", type=Path, default=Path("outputs/kfac_time"))
    parser.add_argument("--adam-lr", type=float, help="race against this rate, in place of trials")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    # Tiny gradients late in a run would otherwise slow either optimizer down several times.
    torch.set_flush_denormal(True)
    for name in arguments.tasks:
        compare(arguments.out, name, arguments.adam_lr)


if __name__ == "__main__":
    main()
