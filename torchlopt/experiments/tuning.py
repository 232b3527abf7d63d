"""Choosing an optimizer's rates from the finished runs of a sweep, and which to try next."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torchlopt.experiments.criteria import Criterion
from torchlopt.experiments.errors import RunError
from torchlopt.experiments.results import RATES, Result, digest

# Where a grid has one value, the next is this many times as large.
_FACTOR = 3


def rates_of(run: Result) -> dict[str, Any]:
    """Its tuned settings."""
    return {key: run.config["optimizer"][key] for key in RATES if key in run.config["optimizer"]}


def trials_of(result: Result, others: Mapping[Path, Result]) -> list[Result]:
    """The tuning seed's runs that differ from `result` in nothing but their rates."""

    def rest(run: Result) -> tuple[Any, ...]:
        settings = {key: value for key, value in run.settings.items() if key not in RATES}
        return run.task, run.optimizer, run.problem, digest(settings), run.config.get("metrics", [])

    runs = {path: run for path, run in others.items() if rest(run) == rest(result)}
    for path, run in runs.items():
        for key, rate in rates_of(run).items():
            # It may go into a config, where a mapping would be instantiated and a string interpolated.
            if rate != result.config["optimizer"].get(key) and not (
                type(rate) in (int, float) and 0 <= rate < math.inf
            ):
                raise RunError(
                    f"The {key} in {path} is no learning rate. Delete that file, and a sweep will repeat the run."
                )
    seeds = [run.config["seed"] for run in runs.values()]
    tuning_seed = max(sorted(set(seeds)), key=seeds.count, default=None)
    return [run for run in runs.values() if run.config["seed"] == tuning_seed]


def best_rates(trials: Sequence[Result], criterion: Criterion) -> dict[str, Any]:
    """Those of the best trial."""
    return rates_of(min(trials, key=lambda run: criterion.order([run])))


def beyond_the_edge(trials: Sequence[Result], criterion: Criterion, key: str) -> dict[str, Any] | None:
    """The next rates to try, if the best value of `key` is the lowest or the highest among the trials like it.

    A second rate starts from its one value and goes up. A tie at the edge is no reason to go on.
    """
    best = best_rates(trials, criterion)
    if not isinstance(best.get(key), int | float) or not best[key]:
        return None
    line = {
        rates[key]: criterion.order([run])
        for run in trials
        if (rates := best | rates_of(run)) | {key: best[key]} == best and rates[key] and run.status != "crashed"
    }
    grid = sorted(line)
    if len(grid) < 2:
        return best | {key: best[key] * _FACTOR} if grid and key != "lr" and line[grid[0]][0] < math.inf else None
    if all(run.status == "diverged" for run in trials):
        edge, inner = grid[:2]
    elif best[key] in (grid[0], grid[-1]) and list(line.values()).count(line[best[key]]) == 1:
        edge, inner = grid[:2] if best[key] == grid[0] else grid[:-3:-1]
    else:
        return None
    return best | {key: float(f"{edge * edge / inner:.3g}")}
