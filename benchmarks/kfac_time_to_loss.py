"""How soon K-FAC reaches the training loss that tuned Adam has after three minutes.

    python benchmarks/kfac_time_to_loss.py [--tasks autoencoder convnet transformer] [--out outputs/kfac_time]

Each run has one thread, and its clock is that thread's CPU time, which on an idle core is the wall clock. So two
copies can run side by side. Finished runs are kept in `--out`, and are not repeated.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import torchlopt
from torchlopt import tasks
from torchlopt.tasks.losses import DECLARATIONS

BUDGET = 180.0
SEEDS = (0, 1, 2)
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
KFAC_TRIALS: dict[str, list[dict[str, Any]]] = {}
ADAPTIVE = {"use_adaptive_learning_rate": True, "use_adaptive_momentum": True, "use_adaptive_damping": True}

Curve = list[tuple[float, int, float]]


def train(name: str, kind: str, settings: dict[str, Any], seed: int, target: float) -> Curve:
    """(seconds, steps, loss on fixed training batches), until the run's time is up or `target` is met.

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
    peak, seconds, steps, curve = optimizer.param_groups[0]["lr"], 0.0, 0, Curve()
    while seconds < (horizon or BUDGET):
        start = time.thread_time() - seconds
        while seconds < min(CHECK_EVERY * (len(curve) + 1), horizon or BUDGET):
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
            curve.append((seconds, steps, statistics.fmean(float(task.loss_fn(model(x), y)) for x, y in checks)))
        if not curve[-1][2] > target:
            break
    return curve


def cached(out: Path, name: str, kind: str, settings: dict[str, Any], seed: int, target: float = 0.0) -> Curve:
    path = out / f"{name},{kind},{','.join(f'{key}={value}' for key, value in settings.items())},seed={seed}.json"
    if not path.exists():
        path.write_text(json.dumps(train(name, kind, settings, seed, target)))
    return json.loads(path.read_text())


def arrival(curve: Curve, target: float) -> tuple[float, float]:
    """The seconds and steps at the first check that meets `target`."""
    return next(((seconds, steps) for seconds, steps, loss in curve if loss <= target), (math.inf, math.inf))


def last_loss(curve: Curve) -> float:
    return curve[-1][2] if math.isfinite(curve[-1][2]) else math.inf


def compare(out: Path, name: str) -> None:
    trials = [{"lr": lr, "seconds": BUDGET} for lr in ADAM_RATES[name]]
    losses = [last_loss(cached(out, name, "adam", trial, 0)) for trial in trials]
    best = trials[losses.index(min(losses))]
    curves = [cached(out, name, "adam", best, seed) for seed in SEEDS]
    target, steps = statistics.median(map(last_loss, curves)), statistics.median(curve[-1][1] for curve in curves)
    print(f"{name}: Adam's trials end at", *(f"{loss:.4f}" for loss in losses))
    print(f"  Adam {best}:", *(f"{last_loss(curve):.4f}" for curve in curves), f"in {steps} steps", flush=True)
    if name not in KFAC_TRIALS:
        return
    tried = [cached(out, name, "kfac", trial, 0, target) for trial in KFAC_TRIALS[name]]
    scores = [(arrival(curve, target)[0], last_loss(curve)) for curve in tried]
    print("  K-FAC's trials (seconds, last loss):", *(f"({seconds:.0f}, {loss:.4f})" for seconds, loss in scores))
    tuned = KFAC_TRIALS[name][scores.index(min(scores))]
    for label, settings in {"tuned": tuned, "defaults": {}, "adaptive": ADAPTIVE}.items():
        curves = [
            cached(out, name, "kfac", settings, seed, target) for seed in SEEDS[: None if label == "tuned" else 1]
        ]
        seconds, needed = zip(*(arrival(curve, target) for curve in curves), strict=True)
        print(
            f"  K-FAC, {label} {tuned if label == 'tuned' else ''}: seconds",
            *(f"{value:.0f}" for value in seconds),
            f"= {BUDGET / statistics.median(seconds):.2f}x sooner, in {statistics.median(needed)} steps; last losses",
            *(f"{last_loss(curve):.4f}" for curve in curves),
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--out", type=Path, default=Path("outputs/kfac_time"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    # Tiny gradients late in a run would otherwise slow either optimizer down several times.
    torch.set_flush_denormal(True)
    for name in arguments.tasks:
        compare(arguments.out, name)


if __name__ == "__main__":
    main()
