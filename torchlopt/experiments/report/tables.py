"""A comparison's tables, as text and as CSV. The first row of a table is its header."""

import csv
import io
import math
import statistics
from typing import Any, TypeAlias

from torchlopt.experiments.criteria import LOSS, Criterion
from torchlopt.experiments.report import verdict
from torchlopt.experiments.report.comparison import SECONDS, STEPS, TRAINING, Comparison, Entry

Table: TypeAlias = list[list[Any]]
# What a terminal has room for, besides the ranked value.
_BRIEF = ("task", "optimizer", "lr", "trials", "seeds", "seconds", "tuning seconds", "speed-up in seconds")


def by_task(comparison: Comparison) -> Table:
    """Each optimizer at its best rates on each task, as medians over the seeds."""
    header = "task, role, optimizer, lr, trials, seeds, training loss, validation loss, seconds, seconds to target"
    later = [
        *_ranked_columns(comparison.criterion),
        "embedding lr factor",
        "tuning seconds",
        "weight decay",
        "schedule",
    ]
    rows: Table = [[*header.split(", "), "speed-up in seconds", "speed-up in steps", "diverged", "crashed", *later]]
    for contest in comparison.contests:
        for name, entry in contest.entries.items():
            setting = [contest.name, contest.role, name, entry.lr, len(entry.trials), len(entry.runs)]
            losses = [entry.median(lambda run: run.train_loss), entry.median(lambda run: run.valid_loss)]
            times = [entry.median(lambda run: run.curve[-1][SECONDS]), entry.arrival(contest.target)]
            speed_ups = [contest.speed_up(entry, axis) for axis in (SECONDS, STEPS)]
            counts = entry.count("diverged"), entry.count("crashed")
            own = entry.runs[0].config["optimizer"]
            tuning = own.get("embedding_lr_factor"), entry.tuning_seconds, own.get("weight_decay"), own.get("schedule")
            rows.append([*setting, *losses, *times, *speed_ups, *counts, *_ranked_values(entry), *tuning])
    return rows


def brief(comparison: Comparison) -> Table:
    """`by_task` in fewer columns, with each task's entries from the best."""
    header, *rows = by_task(comparison)
    label, entries = comparison.criterion.label, [each for c in comparison.contests for each in c.entries.values()]
    tasks = {contest.name: number for number, contest in enumerate(comparison.contests)}
    order = sorted(range(len(rows)), key=lambda row: (tasks[rows[row][0]], entries[row].cost))
    names = dict.fromkeys([*_BRIEF[:2], label, *_ranked_columns(comparison.criterion), *_BRIEF[2:]])
    columns = [header.index(name) for name in names]
    return [[row[column] for column in columns] for row in (header, *(rows[row] for row in order))]


def overall(comparison: Comparison) -> Table:
    """Each optimizer over all tasks."""
    header = "optimizer, tasks, wins, clear wins, mean rank, lowest training loss, lowest validation loss"
    header += ", targets reached, first to target, median speed-up in seconds, median speed-up in steps"
    rows: Table = [[*header.split(", "), "trials", "tuning seconds"]]
    for name in comparison.optimizers:
        pairs = [(contest, contest.entries[name]) for contest in comparison.contests if name in contest.entries]
        won = [contest for contest, _ in pairs if name in verdict.winners(contest)]
        ranks = [1 + sum(rival.cost < own.cost for rival in contest.entries.values()) for contest, own in pairs]
        lowest = [
            sum(math.inf > own.median(cost) <= min(e.median(cost) for e in c.entries.values()) for c, own in pairs)
            for cost in (TRAINING.cost, Criterion(LOSS).cost)
        ]
        slowdowns = [contest.slowdown(entry, SECONDS) for contest, entry in pairs]
        gains = [[x for c, own in pairs if (x := c.speed_up(own, axis)) is not None] for axis in (SECONDS, STEPS)]
        medians = [statistics.median(values) if values else None for values in gains]
        standing = len(won), sum(map(verdict.is_clear, won)), statistics.fmean(ranks)
        tuning = sum(len(own.trials) for _, own in pairs), sum(own.tuning_seconds for _, own in pairs)
        targets = sum(map(math.isfinite, slowdowns)), slowdowns.count(1)
        rows.append([name, len(pairs), *standing, *lowest, *targets, *medians, *tuning])
    return rows


def _ranked_columns(criterion: Criterion) -> list[str]:
    """The two losses at the end have their columns in any case."""
    own = [] if criterion in (TRAINING, Criterion(LOSS)) else [criterion.label]
    return [
        *own,
        "best seed",
        "worst seed",
        *([] if criterion == TRAINING else [f"{criterion.twin.label}, tuned for it"]),
    ]


def _ranked_values(entry: Entry) -> list[float]:
    criterion = entry.criterion
    own = [] if criterion in (TRAINING, Criterion(LOSS)) else [entry.cost]
    costs = [*own, entry.costs[0], entry.costs[-1], *([] if criterion == TRAINING else [entry.by(criterion.twin).cost])]
    return [cost if cost == math.inf else criterion.sign * cost for cost in costs]


def shown(cell: Any) -> str:
    """A cell for people to read."""
    if cell is None or cell == math.inf:
        return "-"
    if not isinstance(cell, float):
        return printable(str(cell))
    return f"{cell:.0f}" if 1e3 <= abs(cell) < 1e7 else f"{cell:.4g}"


def printable(text: str) -> str:
    """With no character that could steer a terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def as_text(table: Table) -> str:
    """Aligned columns, whose headings take two lines where that saves room."""
    halves = [_halves(name) for name in table[0]]
    rows = [*zip(*halves, strict=True), *(list(map(shown, row)) for row in table[1:])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_csv(table: Table) -> bytes:
    """With all digits. Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    file = io.StringIO()
    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_inert, row) for row in table)
    return file.getvalue().encode()


def _inert(cell: Any) -> Any:
    if not isinstance(cell, str):
        return None if cell == math.inf else cell
    text = printable(cell)
    return "'" + text if text.lstrip().startswith(tuple("=+-@")) else text


def _halves(heading: str) -> tuple[str, str]:
    words = heading.split()
    splits = [(" ".join(words[:cut]), " ".join(words[cut:])) for cut in range(len(words))]
    return min(splits, key=lambda pair: max(map(len, pair)))
