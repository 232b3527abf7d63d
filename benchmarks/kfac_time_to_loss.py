"""How soon K-FAC reaches the training loss that tuned Adam has after three minutes.

    python benchmarks/kfac_time_to_loss.py [--tasks autoencoder convnet transformer] [--out outputs/kfac_time]

Each has four trials on seed 0. The two winners then race on three other seeds, in turns of a few seconds, so that a
machine whose speed drifts treats both alike. A run has one thread, and its clock is that thread's CPU time. Finished
runs are kept in `--out`, and are not repeated.
"""

import argparse
import functools
import itertools
import json
import math
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import torchlopt
from torchlopt import tasks
from torchlopt.tasks.models.losses import DECLARATIONS

BUDGET = 180.0
RACE_SEEDS = (1, 2, 3)
CHECK_EVERY = 3.0
CHECK_BATCHES = {"autoencoder": 4, "convnet": 32, "transformer": 16}
TASKS: dict[str, Callable[[], tasks.ModuleTask]] = {
    "autoencoder": lambda: tasks.image_autoencoder(tasks.load_fashion_mnist()),
    "convnet": lambda: tasks.image_convnet(tasks.load_fashion_mnist()),
    "transformer": lambda: tasks.char_transformer(tasks.load_python_docs()),
}
ADAM_RATES = {
    "autoencoder": (5e-4, 1e-3, 2e-3, 4e-3),
    "convnet": (1e-3, 3e-3, 1e-2, 3e-2),
    "transformer": (3e-3, 7e-3, 1.5e-2, 3e-2),
}
KFAC_TRIALS: dict[str, list[dict[str, Any]]] = {
    "autoencoder": [
        {"lr": 0.2, "damping": 0.15, "seconds": 70},
        {"lr": 0.14, "damping": 0.15, "seconds": 70},
        {"lr": 0.25, "damping": 0.15, "seconds": 70},
        {"lr": 0.2, "damping": 0.08, "seconds": 70},
    ],
    "convnet": [
        {"lr": 0.2, "seconds": 120},
        {"lr": 0.2, "seconds": 95},
        {"lr": 0.12, "damping": 3e-4, "seconds": 95},
        {"lr": 0.12, "damping": 3e-4, "seconds": 120},
    ],
    "transformer": [
        {"lr": 0.3, "seconds": 135},
        {"lr": 0.2, "weight_decay": 5e-5, "seconds": 135},
        {"lr": 0.3, "damping": 2e-4, "seconds": 135},
        {"lr": 0.25, "damping": 1e-4, "seconds": 180},
    ],
}
ADAPTIVE = {"use_adaptive_learning_rate": True, "use_adaptive_momentum": True, "use_adaptive_damping": True}

Check = tuple[float, int, float]
Curve = list[Check]


def train(name: str, kind: str, settings: dict[str, Any], seed: int) -> Iterator[Check]:
    """(seconds, steps, loss on fixed training batches), until the run's time is up.

    With `seconds` in the settings, the rate rises over the first 2% of that time and then falls linearly to 0.
    """
    task, settings = TASKS[name](), dict(settings)
    horizon = settings.pop("seconds", None)
    model, key = task.make_module(torch.Generator().manual_seed(seed)), torch.Generator().manual_seed(seed + 100)
    check_key = torch.Generator().manual_seed(99)
    checks = [task.datasets.train(check_key) for _ in range(CHECK_BATCHES[name])]
    optimizer: torch.optim.Optimizer = (
        torch.optim.Adam(model.parameters(), fused=True, **settings)
        if kind == "adam"
        else torchlopt.KFAC(model, **DECLARATIONS[task.loss_fn], **settings)
    )
    peak, seconds, steps, turns = optimizer.param_groups[0]["lr"], 0.0, 0, 0
    while seconds < (horizon or BUDGET):
        start, turns = time.thread_time() - seconds, turns + 1
        while seconds < min(CHECK_EVERY * turns, horizon or BUDGET):
            if horizon:
                optimizer.param_groups[0]["lr"] = peak * min(0.01 + 50 * seconds / horizon, 1 - seconds / horizon)
            x, y = task.datasets.train(key)

            def closure(x: torch.Tensor = x, y: torch.Tensor = y) -> Any:
                optimizer.zero_grad()
                (loss := task.loss_fn(model(x), y)).backward()
                return loss

            optimizer.step(closure)
            seconds, steps = time.thread_time() - start, steps + 1
        with torch.no_grad():
            loss = statistics.fmean(float(task.loss_fn(model(x), y)) for x, y in checks)
        yield seconds, steps, loss


def cached(out: Path, labels: list[str], settings: dict[str, Any], seed: int, compute: Callable[[], Any]) -> Any:
    parts = [*labels, *(f"{key}={value}" for key, value in settings.items()), f"seed={seed}"]
    path = out / f"{','.join(parts)}.json"
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def trial(out: Path, name: str, kind: str, settings: dict[str, Any]) -> Curve:
    return cached(out, [name, kind], settings, 0, lambda: list(train(name, kind, settings, 0)))


def race(name: str, adam: dict[str, Any], kfac: dict[str, Any], seed: int) -> tuple[Curve, Curve]:
    """The two curves, with K-FAC's turns spread evenly among Adam's."""
    theirs, ours, run = Curve(), Curve(), train(name, "kfac", kfac, seed)
    for check in train(name, "adam", adam, seed):
        theirs.append(check)
        if len(ours) * CHECK_EVERY / kfac["seconds"] < check[0] / BUDGET:
            ours.extend(itertools.islice(run, 1))
    return theirs, [*ours, *run]


def arrival(curve: Curve, target: float) -> tuple[float, float]:
    """The seconds and steps at the first check that meets `target`."""
    return next(((seconds, steps) for seconds, steps, loss in curve if loss <= target), (math.inf, math.inf))


def last_loss(curve: Curve) -> float:
    return curve[-1][2] if math.isfinite(curve[-1][2]) else math.inf


def describe(curve: Curve, adam: Curve) -> str:
    seconds, steps = arrival(curve, last_loss(adam))
    outcome = f"{BUDGET / seconds:.2f}x sooner, at {seconds:.0f} s and step {steps}" if seconds < math.inf else "never"
    return f"{outcome}; ends at {last_loss(curve):.4f} in {curve[-1][1]} steps"


def compare(out: Path, name: str, adam_lr: float | None) -> None:
    print(name)
    adam_trials = [{"lr": lr, "seconds": BUDGET} for lr in ADAM_RATES[name]]
    for settings in adam_trials:
        print(f"  Adam {settings}: {last_loss(trial(out, name, 'adam', settings)):.4f}", flush=True)
    adam = min(adam_trials, key=lambda settings: last_loss(trial(out, name, "adam", settings)))
    baseline = trial(out, name, "adam", adam)
    for settings in [{}, ADAPTIVE, *KFAC_TRIALS[name]]:
        print(f"  K-FAC {settings}: {describe(trial(out, name, 'kfac', settings), baseline)}", flush=True)
    curves = [trial(out, name, "kfac", settings) for settings in KFAC_TRIALS[name]]
    scores = [(arrival(curve, last_loss(baseline))[0], last_loss(curve)) for curve in curves]
    kfac = KFAC_TRIALS[name][scores.index(min(scores))]
    adam = adam | {"lr": adam_lr or adam["lr"]}
    for seed in RACE_SEEDS:
        theirs, ours = cached(
            out, [name, f"race,adam={adam['lr']}"], kfac, seed, functools.partial(race, name, adam, kfac, seed)
        )
        print(
            f"  Seed {seed}: Adam {last_loss(theirs):.4f} in {theirs[-1][1]} steps. K-FAC {describe(ours, theirs)}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--out", type=Path, default=Path("outputs/kfac_time"))
    parser.add_argument("--adam-lr", type=float, help="race against this rate, in place of the trials' best")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    # Tiny gradients late in a run would otherwise slow either optimizer down several times.
    torch.set_flush_denormal(True)
    for name in arguments.tasks:
        compare(arguments.out, name, arguments.adam_lr)


if __name__ == "__main__":
    main()
