"""What may make a comparison unfair, and why a figure of it is blank."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from torchlopt.experiments.inputs import checksum
from torchlopt.experiments.report.comparison import Comparison, Contest, Entry
from torchlopt.experiments.results import RATES, Result, tuned_keys


def warnings_of(comparison: Comparison) -> list[str]:
    """Each cause once."""
    found = list(_faults(comparison.results))
    for contest in comparison.contests:
        found += (f"{contest.name}: {doubt}" for doubt in _doubts(contest))
    blanks = defaultdict(set)
    for contest in comparison.contests:
        for entry in contest.entries.values():
            if reason := contest.why_no_speed_up(entry):
                blanks[reason].add(contest.name)
    found += (
        f"Speed-ups over {comparison.baseline} are blank on {_some(tasks)}, since {reason}."
        for reason, tasks in blanks.items()
    )
    return [*found, *_changed_inputs(comparison.results)]


def _faults(results: Sequence[Result]) -> Iterable[str]:
    crashes, others = defaultdict(list), Counter(warning for run in results for warning in run.warnings)
    for run in results:
        if run.status == "crashed":
            crashes[run.error[:400]].append(f"{run.optimizer} on {run.task}")
    for error, runs in crashes.items():
        yield f"{len(runs)} of the runs crashed ({_some(runs)}). {error}"
    yield from (f"In {count} of the runs: {warning}" for warning, count in others.items())


def _doubts(contest: Contest) -> Iterable[str]:
    for name, entry in contest.entries.items():
        yield from _edges(name, entry)
        finished = [run for run in entry.runs if run.status == "finished" and not run.warnings]
        if any(entry.criterion.cost(run) == math.inf for run in finished):
            yield f"runs of {name} have no {entry.criterion.label}, and rank last. Run them with it."
    runs = [run for entry in contest.entries.values() for run in entry.runs]
    # Those that widened a grid, and an optimizer that is not tuned, are in the column of trials.
    grids = {
        name: sum("extends" not in own[0].config for own in entry.trials)
        for name, entry in contest.entries.items()
        if "lr" in tuned_keys(entry.runs[0].config["optimizer"])
    }
    if len(set(grids.values())) > 1:
        yield f"the optimizers had unequal numbers of trials: {grids}."
    setups = [run.environment for run in runs if run.environment]
    if len({(str(setup.get("hardware")), str(setup.get("threads"))) for setup in setups}) > 1:
        yield "the runs differ in hardware or threads, so their seconds cannot be compared."
    if len({run.data for run in runs if run.data}) > 1:
        yield "the runs saw different data, as happens to Python's own text from version to version."


def _edges(name: str, entry: Entry) -> Iterable[str]:
    best = min(entry.scores)
    for key in dict.fromkeys((*RATES, *tuned_keys(entry.runs[0].config["optimizer"]))):
        values = [runs[0].config["optimizer"].get(key) for runs in entry.trials]
        tried = {value for value in values if isinstance(value, int | float)}
        winners = {value for value in tried if (value, best) in zip(values, entry.scores, strict=True)}
        is_decided = len(tried) > 1 and best < math.inf and len(winners) == 1
        # Nothing lies below a weight decay of 0.
        if is_decided and (value := winners.pop()) and value in (min(tried), max(tried)):
            side = "lowest" if value == min(tried) else "highest"
            yield f"the best {key} of {name}, {value:g}, is the {side} of its grid. Widen the grid."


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


def _some(names: Iterable[str]) -> str:
    ordered = sorted(set(names))
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if len(ordered) > 3 else "")
