"""K-FAC's defaults against tuned AdamW and Muon on the suite, on the clock. All have the same steps and schedule.

    python benchmarks/kfac_suite.py held_out

The peers' tuning trials are kept under --trials, and are not repeated.
"""

import argparse
import math
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import helm
import torch

from torchlopt._random import stream
from torchlopt.experiments.sweep import suite

STRETCHES = 50
# A stretch's mean loss is noisy, and the lowest of many would be luck.
SMOOTHING = 3


class Run(NamedTuple):
    """After each stretch: the seconds so far, and the running training loss."""

    curve: list[tuple[float, float]]
    valid_loss: float

    @property
    def lowest(self) -> float:
        return min(loss for _, loss in self.curve)

    def arrival(self, target: float) -> float:
        return next((seconds for seconds, loss in self.curve if loss <= target), math.inf)


def in_turns(problem: helm.Problem, starts: dict[str, helm.Start], seed: int) -> dict[str, Run]:
    """The optimizers take turns at each stretch, so that a machine whose speed drifts treats all alike."""
    task = problem.task()
    trainings = {
        name: start(task, task.make_module(stream(seed, "module")), problem.steps, seed)
        for name, start in starts.items()
    }
    seconds, losses, curves = dict.fromkeys(starts, 0.0), {name: [] for name in starts}, {name: [] for name in starts}  # type: ignore[var-annotated]
    for _ in range(STRETCHES):
        for name, training in trainings.items():
            began = time.thread_time()
            losses[name].append(statistics.fmean(training.advance(problem.steps // STRETCHES)))
            seconds[name] += time.thread_time() - began
            curves[name].append((seconds[name], statistics.fmean(losses[name][-SMOOTHING:])))
    return {name: Run(curves[name], training.final_losses(20)["valid_loss"]) for name, training in trainings.items()}


def race(problem: helm.Problem, rates: dict[str, float]) -> dict[str, float]:
    """Prints medians over the seeds, and returns the speed-ups."""
    starts = {name: helm.peer(name, lr) for name, lr in (rates | {"kfac": 0.1}).items()}
    rounds, speed_ups = [in_turns(problem, starts, seed) for seed in helm.SEEDS], {}
    for name in starts:
        pairs = [(runs["adamw"], runs[name]) for runs in rounds]
        by_seed = [adamw.arrival(adamw.lowest) / run.arrival(adamw.lowest) for adamw, run in pairs]
        speed_ups[name] = statistics.median(by_seed)
        figures = [(run.curve[-1][0] / adamw.curve[-1][0], run.lowest, run.valid_loss) for adamw, run in pairs]
        cells = "a step {:.2f} | training loss {:.4g} | validation loss {:.4g}"
        sooner = f"sooner {speed_ups[name]:.2f} ({', '.join(f'{each:.2f}' for each in by_seed)})"
        print(
            problem.label,
            name,
            sooner,
            cells.format(*map(statistics.median, zip(*figures, strict=True))),
            sep=" | ",
            flush=True,
        )
    return speed_ups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("role", choices=["held_out", "validation", "training"])
    parser.add_argument("--only", nargs="+", help="names of tasks")
    parser.add_argument("--rates", nargs=2, type=float, help="AdamW's and Muon's for those tasks, in place of trials")
    parser.add_argument("--trials", type=Path, default=Path("outputs/helm_trials"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    found = []
    for task in arguments.only or [name for name, role in suite().items() if role == arguments.role]:
        problem, peers = helm.problem(task), ("adamw", "muon")
        rates = arguments.rates or [helm.tuned(problem, name, 3, arguments.trials)[0] for name in peers]
        found.append(race(problem, dict(zip(peers, rates, strict=True))))
    for name in ("kfac", "muon"):
        own = [each[name] for each in found]
        print(f"{name}: sooner on {sum(each > 1 for each in own)} of {len(own)}, median {statistics.median(own):.2f}")


if __name__ == "__main__":
    main()
