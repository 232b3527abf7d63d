"""Choosing an optimizer's settings from the finished runs of a sweep, and which to try next."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchlopt.experiments.criteria import Criterion
from torchlopt.experiments.errors import RunError
from torchlopt.experiments.optimizers import SCHEDULES
from torchlopt.experiments.results import RATES, TUNABLE, Result, digest, tuned_keys

Settings = dict[str, Any]
_LADDERS = {
    "weight_decay": (0, 0.01, 0.1, 0.3, 1, 3, 10, 30, 100, 300),
    "embedding_lr_factor": (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000),
}
# A small weight decay does nothing, and so must rise until it does harm: by this share of the best value.
_HARM = 0.003


def trials_of(result: Result, others: Mapping[Path, Result]) -> list[Result]:
    """The tuning seed's runs that differ from `result` in nothing but the settings that are tuned."""
    keys = {*RATES, *tuned_keys(result.config["optimizer"])}

    def rest(run: Result) -> tuple[Any, ...]:
        settings = {key: value for key, value in run.settings.items() if key not in keys}
        return run.task, run.optimizer, run.problem, digest(settings), run.config.get("metrics", [])

    runs = {path: run for path, run in others.items() if rest(run) == rest(result)}
    for path, run in runs.items():
        for key, value in _settings(run, result).items():
            # It may go into a config, where a mapping would be instantiated and a string interpolated.
            is_plain = (
                value in SCHEDULES if key == "schedule" else type(value) in (int, float) and 0 <= value < math.inf
            )
            if value != result.config["optimizer"].get(key) and not is_plain:
                raise RunError(f"The {key} in {path} is not valid. Delete that file, and a sweep will repeat the run.")
    seeds = [run.config["seed"] for run in runs.values()]
    tuning_seed = max(sorted(set(seeds)), key=seeds.count, default=None)
    return [run for run in runs.values() if run.config["seed"] == tuning_seed]


def best_settings(result: Result, trials: Sequence[Result], criterion: Criterion) -> Settings:
    """What the best trial chose for the settings that `result` tunes."""
    return _settings(min(trials, key=lambda run: criterion.order([run])), result)


def search(
    result: Result, grid: Sequence[Result], criterion: Criterion, most: int, run: Callable[[str, Settings], Result]
) -> None:
    """From a first grid of rates, move one setting at a time until its best value lies inside those tried.

    It sees only the trials that it asks for, so a sweep that resumes takes the same path.

    Args:
        most: The most trials in each setting's turn.
        run: Makes the trial that changes this key, to these settings, or finds it done.
    """
    trials, keys = list(grid), tuned_keys(result.config["optimizer"])
    # The decay comes first, since in a model that overfits, a rate that is far too low would stand in for it.
    turns = [(key, [criterion]) for key in ("weight_decay", *TUNABLE)] if keys != ("lr",) else []
    # The other settings move the best rate, so it comes last too, for the end of a run and for its best point.
    for key, criteria in [*turns, ("lr", [criterion, criterion.twin])]:
        for _ in range(most if key in keys else 0):
            wanted = (settings for each in criteria for settings in _untried(result, trials, each, key))
            if (settings := next(wanted, None)) is None:
                break
            trials.append(run(key, settings))


def _settings(run: Result, like: Result) -> Settings:
    own = like.config["optimizer"] | run.config["optimizer"]
    return {key: own[key] for key in (*RATES, *tuned_keys(like.config["optimizer"])) if key in own}


def _untried(result: Result, trials: Sequence[Result], criterion: Criterion, key: str) -> Iterator[Settings]:
    """The best trial's neighbours along `key` that are still to be run."""
    tried = [(_settings(run, result), criterion.order([run])) for run in trials if run.status != "crashed"]
    best, (least, _) = min(tried, key=lambda pair: pair[1], default=({}, (math.inf, math.inf)))
    if key not in best:
        return
    rates = _widened(sorted({rate for settings, _ in tried if (rate := settings.get("lr"))}))
    line = {settings[key]: order for settings, order in tried if settings | {key: best[key]} == best}
    if least == math.inf:
        if key == "lr" and rates and all(run.status == "diverged" for run in trials):
            yield best | {key: rates[0]}
    elif key == "schedule":
        for schedule in ("linear", "constant_with_warmup"):
            if all(settings[key] != schedule for settings, _ in tried):
                # A constant rate goes further than one that decays from the same height.
                shift = best[key].startswith("constant") - schedule.startswith("constant")
                yield best | {key: schedule} | ({"lr": rates[rates.index(best["lr"]) + shift]} if rates else {})
    elif isinstance(value := best[key], int | float):
        ladder = _LADDERS.get(key, rates)
        below, above = [each for each in ladder[::-1] if each < value], [each for each in ladder if each > value]
        if key == "weight_decay":
            above = [each for each in above if each not in line or line[each][0] > least + _HARM * abs(least)]
        elif list(line.values()).count(line[value]) > 1:
            # A tie is no reason to go on.
            return
        sides = [below, above] if key == "lr" else [above, below]
        yield from (best | {key: side[0]} for side in sides if side and side[0] not in line)


def _widened(rates: list[float]) -> list[float]:
    """With one more at each end, as far off as its neighbour. One rate alone is no grid."""
    if len(rates) < 2:
        return []
    lower, higher = (float(f"{edge * edge / inner:.3g}") for edge, inner in (rates[:2], rates[:-3:-1]))
    return [lower, *rates, higher]
