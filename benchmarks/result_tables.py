"""The tables and the plot of docs/results.md, from the stored results.

python benchmarks/result_tables.py
"""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from torchlopt.experiments.criteria import Criterion
from torchlopt.experiments.report import plots
from torchlopt.experiments.report.comparison import SECONDS, STEPS, Comparison, Contest, Entry
from torchlopt.experiments.report.verdict import winners
from torchlopt.experiments.results import TUNABLE, Result, load_exported, tuned_keys

ROOT = Path(__file__).parents[1]
OURS = {"helm": "Helm", "helm_averaged": "Helm, averaged", "kfac_untuned": "K-FAC"}
BASELINES = {"adamw": "AdamW", "muon": "Muon", "schedule_free": "Schedule-free", "prodigy": "Prodigy"}
NAMES = OURS | BASELINES


def stored_runs() -> list[Result]:
    return list(load_exported(ROOT / "benchmarks/results/real.jsonl.gz"))


def comparison(runs: Iterable[Result], baseline: str = "adamw") -> Comparison:
    return Comparison([run for run in runs if run.optimizer in NAMES], baseline, "valid_loss")


def tables() -> list[str]:
    """In the page's order."""
    runs = stored_runs()
    contests = sorted(comparison(runs).contests, key=lambda each: each.role == "held_out")
    validation = [run for run in runs if run.config["task"]["benchmark"]["role"] == "validation"]
    return [
        summary([each for each in contests if each.role == "validation"]),
        values(contests, lambda entry: entry),
        values(contests, own_metric, names_metric=True),
        values(contests, at_best),
        *(speed_ups(validation, name) for name in ("helm", "kfac_untuned")),
        settings(contests),
    ]


def summary(contests: Sequence[Contest]) -> str:
    header = "Optimizer", "Wins", "At or below AdamW", "Median loss", "Worst loss", "At the best point", "Time"
    rows = [[*header, "With its search"]]
    for name, title in NAMES.items():
        pairs = [(each.entries[name], each.entries["adamw"]) for each in contests]
        losses = [own.cost / adamw.cost for own, adamw in pairs]
        counts = sum(name in winners(each) for each in contests), sum(loss <= 1 for loss in losses)
        best = statistics.median(at_best(own).cost / at_best(adamw).cost for own, adamw in pairs)
        time = statistics.median(seconds(own) / seconds(adamw) for own, adamw in pairs)
        search = statistics.median((own.tuning_seconds + seconds(own)) / seconds(adamw) for own, adamw in pairs)
        ratios = (f"{each:.2f}" for each in (statistics.median(losses), max(losses), best, time))
        rows.append([title, *map(str, counts), *ratios, f"{search:.1f}"])
    return markdown(rows)


def values(contests: Sequence[Contest], view: Callable[[Entry], Entry], names_metric: bool = False) -> str:
    rows = [["Task", *["Metric"] * names_metric, *NAMES.values()]]
    for contest in contests:
        entries = {name: view(entry) for name, entry in contest.entries.items()}
        least = min(entry.cost for entry in entries.values())
        cells = [cell(entries[name], least) if name in entries else "" for name in NAMES]
        rows.append([label(contest), *[entries["adamw"].criterion.label] * names_metric, *cells])
    return markdown(rows)


def speed_ups(runs: Sequence[Result], name: str) -> str:
    rows = [[f"{NAMES[name]} against", *BASELINES.values(), "Its time"]]
    for contests in zip(*(comparison(runs, baseline).contests for baseline in BASELINES), strict=True):
        gains = [[each.speed_up(each.entries[name], axis) for axis in (STEPS, SECONDS)] for each in contests]
        cells = [f"{steps:.2f}, {time:.2f}" if steps else "never" for steps, time in gains]
        entries = contests[0].entries
        rows.append([label(contests[0]), *cells, f"{seconds(entries[name]) / seconds(entries['adamw']):.2f}"])
    return markdown(rows)


def settings(contests: Sequence[Contest]) -> str:
    rows = [["Task", *BASELINES.values(), "AdamW's run, seconds", "All trials, seconds"]]
    for contest in contests:
        entries = [contest.entries[name] for name in BASELINES]
        total = sum(entry.tuning_seconds + seconds(entry) for entry in entries)
        rows.append([label(contest), *map(best_setting, entries), f"{seconds(entries[0]):.1f}", f"{total:,.0f}"])
    return markdown(rows)


def best_setting(entry: Entry) -> str:
    own = entry.runs[0].config["optimizer"]
    numbers = [f"{own[key]:.3g}" for key in TUNABLE[:-1] if key in tuned_keys(own)]
    return ", ".join(numbers + ["constant"] * (own["schedule"] == "constant_with_warmup")) + f" ({len(entry.trials)})"


def own_metric(entry: Entry) -> Entry:
    """The runs that are best by their loss."""
    return Entry.of(entry.runs, Criterion(entry.runs[0].config["metrics"][0]))


def at_best(entry: Entry) -> Entry:
    return entry.by(entry.criterion.twin)


def seconds(entry: Entry) -> float:
    return entry.median(lambda run: run.curve[-1][SECONDS])


def label(contest: Contest) -> str:
    return f"`{contest.name}`" + "\\*" * (contest.role == "held_out")


def cell(entry: Entry, least: float) -> str:
    """The median, and half of the range."""
    if entry.costs[-1] == math.inf:
        return f"{entry.costs.count(math.inf)} diverged"
    value, spread = entry.criterion.sign * entry.cost, (entry.costs[-1] - entry.costs[0]) / 2
    # One figure more for a small leading digit.
    decimals = max(0, 2 - math.floor(math.log10(abs(least))) + (1 <= abs(least) < 10))
    shown = f"{value:.1e}" if decimals > 5 else f"{value:.{decimals}f}"
    plus_minus = f"{spread / value:.0%}" if decimals > 5 else f"{spread:.{decimals}f}"
    return f"{f'**{shown}**' if entry.cost == least else shown} ±{plus_minus}"


def markdown(rows: Iterable[Sequence[str]]) -> str:
    header, *body = rows
    return "\n".join(
        [f"| {' | '.join(header)} |", "|---" * len(header) + "|", *(f"| {' | '.join(row)} |" for row in body)]
    )


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
    shown = [run for run in stored_runs() if run.config["task"]["benchmark"]["role"] == "validation"]
    figure = plots.figures(comparison(shown))["validation_steps"]
    (ROOT / "docs/plots/real_validation.png").write_bytes(plots.rendered(figure, "png"))
