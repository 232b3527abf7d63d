"""`Comparison`: each optimizer at its best setting on each task, and what may make that unfair."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torchlopt.experiments.inputs import checksum
from torchlopt.experiments.results import Result

MAX_TASKS, MAX_OPTIMIZERS = 200, 40
STEPS, SECONDS, LOSS = range(3)
_Key = TypeVar("_Key", bound=Hashable)


@dataclass
class Entry:
    """One optimizer on one task.

    Attributes:
        trials: The runs of each setting that was tried.
        scores: Each trial's final training loss, as the median over the seeds that all trials share.
        runs: The best trial's, one for each seed.
    """

    trials: list[list[Result]]
    scores: list[float]
    runs: list[Result]

    @classmethod
    def of(cls, results: Iterable[Result]) -> "Entry":
        """Choose the best trial."""
        by_trial = _grouped(results, lambda run: run.trial).values()
        trials = [list({run.config["seed"]: run for run in runs}.values()) for runs in by_trial]
        shared = set.intersection(*({run.config["seed"] for run in runs} for runs in trials))
        scores = [
            statistics.median(run.train_loss for run in runs if run.config["seed"] in shared or not shared)
            for runs in trials
        ]
        return cls(trials, scores, trials[scores.index(min(scores))])

    @property
    def lr(self) -> float | None:
        """The best learning rate."""
        return _rate(self.runs[0])

    def median(self, value: Callable[[Result], float]) -> float:
        """Over the seeds, where a run that did not finish counts as infinite."""
        return statistics.median(value(run) if run.status == "finished" else math.inf for run in self.runs)

    @property
    def lowest_loss(self) -> float:
        """The lowest that the curves of more than half of the seeds reach."""
        return statistics.median_high(
            min(point[LOSS] for point in run.curve) if run.status == "finished" else math.inf for run in self.runs
        )

    def arrival(self, loss: float | None, axis: int = SECONDS) -> float:
        """The seconds or steps until the loss is first at or below `loss`."""
        return math.inf if loss is None else self.median(lambda run: _crossing(run.curve, loss, axis))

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
        """How many times sooner than the baseline `entry` reaches the baseline's lowest loss. 0 if it never does."""
        if self.baseline is None or (bar := self.baseline.lowest_loss) == math.inf:
            return None
        return self.baseline.arrival(bar, axis) / max(entry.arrival(bar, axis), 1e-9)

    def slowdown(self, entry: Entry, axis: int) -> float:
        """The cost of reaching the target, as a multiple of the least that any entry needs."""
        least, own = (
            min(rival.arrival(self.target, axis) for rival in self.entries.values()),
            entry.arrival(self.target, axis),
        )
        return own / max(least, 1e-9) if own < math.inf else math.inf


class Comparison:
    """Runs, sorted into contests. Those of one task name and different task settings or budgets are kept apart."""

    def __init__(self, results: Sequence[Result], baseline: str | None) -> None:
        self.results, self.optimizers = results, sorted({run.optimizer for run in results})
        if baseline is not None and baseline not in self.optimizers:
            raise ValueError(f"No run has the optimizer {baseline!r}. Choose --baseline from {self.optimizers}.")
        self.baseline = baseline or "adam"
        groups = _grouped(results, lambda run: (run.task, run.problem))
        if len(groups) > MAX_TASKS or len(self.optimizers) > MAX_OPTIMIZERS:
            raise ValueError(
                f"There are {len(groups)} tasks and {len(self.optimizers)} optimizers, and a report takes "
                f"{MAX_TASKS} and {MAX_OPTIMIZERS}. Name fewer folders."
            )
        names = Counter(task for task, _ in groups)
        self.contests = [
            self._contest(task if names[task] == 1 else f"{task} ({problem})", runs)
            for (task, problem), runs in sorted(groups.items())
        ]
        self.warnings = [warning for contest in self.contests for warning in _doubts(contest)]
        self.warnings += _changed_inputs(results)

    def _contest(self, name: str, runs: Sequence[Result]) -> Contest:
        entries = {key: Entry.of(own) for key, own in sorted(_grouped(runs, lambda run: run.optimizer).items())}
        target = min((found for run in runs if (found := run.config.get("target")) is not None), default=None)
        if target is None:
            lowest = [entry.lowest_loss for entry in entries.values()]
            target = statistics.median_high(finite) if (finite := list(filter(math.isfinite, lowest))) else None
        role = (runs[0].config["task"].get("benchmark") or {}).get("role", "")
        return Contest(name, str(role), target, entries, entries.get(self.baseline))


def _doubts(contest: Contest) -> Iterable[str]:
    for name, entry in contest.entries.items():
        rates = list(entry.by_rate())
        if len(rates) > 1 and entry.lr in (rates[0], rates[-1]) and min(entry.scores) < math.inf:
            side = "lowest" if entry.lr == rates[0] else "highest"
            yield f"{contest.name}: the best lr of {name}, {entry.lr:g}, is the {side} of its grid. Widen the grid."
        yield from _other_edges(contest.name, name, entry)
        if crashed := [run for runs in entry.trials for run in runs if run.status == "crashed"]:
            yield f"{contest.name}: {len(crashed)} of the runs of {name} crashed. {crashed[0].error[:300]}"
    budgets = {name: len(entry.trials) for name, entry in contest.entries.items()}
    if len(set(budgets.values())) > 1:
        yield f"{contest.name}: the optimizers had unequal numbers of trials: {budgets}."
    setups = [run.environment for entry in contest.entries.values() for run in entry.runs if run.environment]
    if len({(str(setup.get("hardware")), str(setup.get("threads"))) for setup in setups}) > 1:
        yield f"{contest.name}: the runs differ in hardware or threads, so their seconds cannot be compared."


def _changed_inputs(results: Sequence[Result]) -> Iterable[str]:
    versions: dict[str, set[str]] = defaultdict(set)
    for run in results:
        for name, recorded in run.inputs.items():
            if run.status != "crashed":
                versions[name].add(recorded)
    for name, recorded_versions in versions.items():
        if len(recorded_versions) > 1:
            yield f"The runs read {len(recorded_versions)} different versions of {name}, so they may not be comparable."
        elif checksum(name) not in (None, *recorded_versions):
            yield f"{name} is no longer the file that the runs read."


def _other_edges(task: str, name: str, entry: Entry) -> Iterable[str]:
    for key, best in entry.runs[0].config["optimizer"].items():
        tried = {value for runs in entry.trials if _is_number(value := runs[0].config["optimizer"].get(key))}
        if key != "lr" and _is_number(best) and best and len(tried) > 1 and best in (min(tried), max(tried)):
            yield f"{task}: the best {key} of {name}, {best:g}, is on the edge of its grid. Widen the grid."


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _rate(run: Result) -> float | None:
    return rate if _is_number(rate := run.config["optimizer"].get("lr")) else None


def _crossing(curve: Sequence[Sequence[float]], loss: float, axis: int) -> float:
    """Read between the two points around it."""
    for before, point in zip([curve[0], *curve], curve, strict=False):
        if point[LOSS] <= loss:
            share = (loss - point[LOSS]) / (before[LOSS] - point[LOSS]) if before is not point else 0
            return point[axis] - share * (point[axis] - before[axis])
    return math.inf


def _grouped(results: Iterable[Result], key: Callable[[Result], _Key]) -> dict[_Key, list[Result]]:
    groups = defaultdict(list)
    for run in results:
        groups[key(run)].append(run)
    return groups
