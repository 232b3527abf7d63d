"""`Comparison`: each optimizer at its best setting on each task."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torchlopt.experiments.criteria import TRAINING_LOSS, Criterion, median_cost
from torchlopt.experiments.results import RATES, Result, tuned_keys

MAX_TASKS, MAX_OPTIMIZERS = 200, 40
STEPS, SECONDS, LOSS = range(3)
TRAINING = Criterion(TRAINING_LOSS)
_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)


@dataclass
class Entry:
    """One optimizer, with one value of each setting that is not tuned, on one task.

    Attributes:
        trials: The runs of each choice of the tuned settings that was tried.
        scores: Each trial's cost, as the median over the seeds that all trials share.
        runs: The best trial's, one for each seed.
    """

    criterion: Criterion
    trials: list[list[Result]]
    scores: list[float]
    runs: list[Result]

    @classmethod
    def of(cls, results: Iterable[Result], criterion: Criterion) -> "Entry":
        """Choose the best trial."""
        # Of runs that differ only in the metrics that they took, one that has this metric counts.
        results = sorted(results, key=lambda run: (criterion.cost(run) < math.inf, run.status != "crashed"))
        by_trial = sorted(grouped(results, lambda run: run.trial).values(), key=lambda runs: _rate(runs[0]) or 0)
        trials = [list({run.config["seed"]: run for run in runs}.values()) for runs in by_trial]
        shared = set.intersection(*({run.config["seed"] for run in runs} for runs in trials))
        orders = [
            criterion.order([run for run in runs if run.config["seed"] in shared or not shared]) for runs in trials
        ]
        return cls(criterion, trials, [cost for cost, _ in orders], trials[orders.index(min(orders))])

    def by(self, criterion: Criterion) -> "Entry":
        """The same runs, tuned for something else."""
        return Entry.of((run for runs in self.trials for run in runs), criterion)

    @property
    def lr(self) -> float | None:
        """The best learning rate."""
        return _rate(self.runs[0])

    @property
    def costs(self) -> list[float]:
        """Of each seed, from the best to the worst."""
        return sorted(map(self.criterion.cost, self.runs))

    @property
    def cost(self) -> float:
        """The median of those."""
        return median_cost(self.costs)

    @property
    def tuning_seconds(self) -> float:
        """The training time of the trials that lost, each on its first seed."""
        firsts = (min(runs, key=lambda run: run.config["seed"]) for runs in self.trials if runs is not self.runs)
        return float(sum(run.curve[-1][SECONDS] for run in firsts if run.curve))

    def median(self, value: Callable[[Result], float]) -> float:
        """Over the seeds, where a run that did not finish counts as infinite."""
        return statistics.median(value(run) if run.status == "finished" else math.inf for run in self.runs)

    def lowest(self, criterion: Criterion) -> float:
        """The lowest cost that the curves of more than half of the seeds reach."""
        curves = (criterion.curve(run) if run.status == "finished" else [] for run in self.runs)
        return statistics.median_high(min((point[LOSS] for point in curve), default=math.inf) for curve in curves)

    def arrival(self, cost: float | None, axis: int = SECONDS, criterion: Criterion = TRAINING) -> float:
        """The seconds or steps until the curve is first at or below `cost`."""
        return math.inf if cost is None else self.median(lambda run: _crossing(criterion.curve(run), cost, axis))

    def by_rate(self) -> dict[float, float]:
        """The best score at each learning rate, in rising order."""
        scored = [
            (rate, score) for runs, score in zip(self.trials, self.scores, strict=True) if (rate := _rate(runs[0]))
        ]
        return dict(sorted(scored, key=lambda pair: (pair[0], -pair[1])))

    def count(self, status: str) -> int:
        """The runs of all trials that ended so."""
        return sum(run.status == status for runs in self.trials for run in runs)


@dataclass
class Contest:
    """One task. `baseline` is among its entries, if it was run here."""

    name: str
    role: str
    target: float | None
    entries: dict[str, Entry]
    baseline: Entry | None

    def speed_up(self, entry: Entry, axis: int = SECONDS) -> float | None:
        """How many times sooner than the baseline `entry` reaches the baseline's best. 0 if it never does."""
        if self.why_no_speed_up(entry):
            return None
        assert self.baseline is not None
        bar = self.baseline.lowest(criterion := entry.criterion)
        return self.baseline.arrival(bar, axis, criterion) / max(entry.arrival(bar, axis, criterion), 1e-9)

    def why_no_speed_up(self, entry: Entry) -> str | None:
        """If there is none."""
        if self.baseline is None:
            return "the baseline has no run on that task. Choose another with --baseline"
        for each in (self.baseline, entry):
            if any(run.status == "finished" and not each.criterion.curve(run) for run in each.runs):
                return f"some runs have no curve of their {each.criterion.label}"
        return "most of the baseline's runs failed" if self.baseline.lowest(entry.criterion) == math.inf else None

    def slowdown(self, entry: Entry, axis: int) -> float:
        """The cost of reaching the target, as a multiple of the least that any entry needs."""
        least, own = (
            min(rival.arrival(self.target, axis) for rival in self.entries.values()),
            entry.arrival(self.target, axis),
        )
        return own / max(least, 1e-9) if own < math.inf else math.inf


class Comparison:
    """Runs, sorted into contests. Those of one task name and different task settings or budgets are kept apart.

    Args:
        rank_by: By default what most of the runs were started with.
    """

    def __init__(self, results: Sequence[Result], baseline: str | None, rank_by: str | None = None) -> None:
        usual = Counter(str(run.config.get("rank_by", TRAINING_LOSS)) for run in results).most_common(1)[0][0]
        self.results, self.criterion = results, Criterion.parse(rank_by or usual)
        groups = grouped(results, lambda run: (run.task, run.problem))
        swept: dict[str, set[str]] = defaultdict(set)
        for runs in groups.values():
            for name, own in grouped(runs, lambda run: run.optimizer).items():
                tuned = {key for run in own for key in tuned_keys(run.config["optimizer"])}
                swept[name] |= _varying([_flat(run.settings) for run in own]) - {*RATES, *tuned}
        self._labels = {id(run): _label(run.optimizer, _flat(run.settings), swept[run.optimizer]) for run in results}
        self.optimizers = sorted(set(self._labels.values()))
        if len(groups) > MAX_TASKS or len(self.optimizers) > MAX_OPTIMIZERS:
            raise ValueError(
                f"There are {len(groups)} tasks and {len(self.optimizers)} optimizers, and a report takes "
                f"{MAX_TASKS} and {MAX_OPTIMIZERS}. Name fewer folders."
            )
        if baseline is not None and baseline not in self.optimizers:
            raise ValueError(f"No run has the optimizer {baseline!r}. Choose --baseline from {self.optimizers}.")
        self.baseline = baseline or (
            "adamw" if "adam" not in self.optimizers and "adamw" in self.optimizers else "adam"
        )
        self.contests = []
        for task, problems in sorted(grouped(groups.values(), lambda runs: runs[0].task).items()):
            settings = [_problem_settings(runs[0]) for runs in problems]
            names = [_label(task, own, _varying(settings)) for own in settings]
            self.contests += sorted(map(self._contest, names, problems), key=lambda contest: contest.name)

    def _contest(self, name: str, runs: Sequence[Result]) -> Contest:
        by_label = sorted(grouped(runs, lambda run: self._labels[id(run)]).items())
        entries = {label: Entry.of(own, self.criterion) for label, own in by_label}
        target = min((found for run in runs if (found := run.config.get("target")) is not None), default=None)
        if target is None:
            lowest = [entry.lowest(TRAINING) for entry in entries.values()]
            target = statistics.median_high(finite) if (finite := list(filter(math.isfinite, lowest))) else None
        role = (runs[0].config["task"].get("benchmark") or {}).get("role", "")
        return Contest(name, str(role), target, entries, entries.get(self.baseline))


def _problem_settings(run: Result) -> dict[str, Any]:
    task = {key: value for key, value in run.config["task"].items() if key != "benchmark"}
    return _flat(task) | run.conditions | {key: run.config[key] for key in ("steps", "valid_batches")}


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


def _varying(settings: Sequence[Mapping[str, Any]]) -> set[str]:
    keys = {key for own in settings for key in own}
    return {key for key in keys if len({repr(own.get(key, ...)) for own in settings}) > 1}


def _label(name: str, settings: Mapping[str, Any], keys: set[str]) -> str:
    shown = ", ".join(f"{key}={settings[key]}" for key in sorted(keys) if key in settings)
    return f"{name} ({shown})" if shown else name


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _rate(run: Result) -> float | None:
    return rate if _is_number(rate := run.config["optimizer"].get("lr")) else None


def _crossing(curve: Sequence[Sequence[float]], loss: float, axis: int) -> float:
    """Read between the two points around it."""
    for before, point in zip([*curve[:1], *curve], curve, strict=False):
        if point[LOSS] <= loss:
            share = (loss - point[LOSS]) / (before[LOSS] - point[LOSS]) if before is not point else 0
            return point[axis] - share * (point[axis] - before[axis])
    return math.inf


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    """The items that have each key, in their order."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
