"""A comparison's tables, as text and as CSV. The first row of a table is its header."""

import csv
import io
import math
import statistics
from typing import Any, TypeAlias

from torchlopt.experiments.report.comparison import SECONDS, STEPS, Comparison

Table: TypeAlias = list[list[Any]]


def by_task(comparison: Comparison) -> Table:
    """Each optimizer at its best setting on each task, as medians over the seeds."""
    header = "task, role, optimizer, lr, trials, seeds, training loss, validation loss, seconds, seconds to target"
    rows: Table = [[*header.split(", "), "speed-up in seconds", "speed-up in steps", "diverged", "crashed"]]
    for contest in comparison.contests:
        for name, entry in contest.entries.items():
            setting = [contest.name, contest.role, name, entry.lr, len(entry.trials), len(entry.runs)]
            losses = [entry.median(lambda run: run.train_loss), entry.median(lambda run: run.valid_loss)]
            times = [entry.median(lambda run: run.curve[-1][SECONDS]), entry.arrival(contest.target)]
            speed_ups = [contest.speed_up(entry, axis) for axis in (SECONDS, STEPS)]
            rows.append([*setting, *losses, *times, *speed_ups, entry.count("diverged"), entry.count("crashed")])
    return rows


def overall(comparison: Comparison) -> Table:
    """Each optimizer over all tasks."""
    header = "optimizer, tasks, lowest training loss, lowest validation loss, targets reached, first to target"
    rows: Table = [[*header.split(", "), "median speed-up in seconds", "median speed-up in steps"]]
    for name in comparison.optimizers:
        pairs = [(contest, contest.entries[name]) for contest in comparison.contests if name in contest.entries]
        wins = [
            sum(math.inf > own.median(loss) <= min(e.median(loss) for e in c.entries.values()) for c, own in pairs)
            for loss in (lambda run: run.train_loss, lambda run: run.valid_loss)
        ]
        slowdowns = [contest.slowdown(entry, SECONDS) for contest, entry in pairs]
        gains = [[x for c, own in pairs if (x := c.speed_up(own, axis)) is not None] for axis in (SECONDS, STEPS)]
        medians = [statistics.median(values) if values else None for values in gains]
        rows.append([name, len(pairs), *wins, sum(map(math.isfinite, slowdowns)), slowdowns.count(1), *medians])
    return rows


def shown(cell: Any) -> str:
    """A cell for people to read."""
    if cell is None or cell == math.inf:
        return "-"
    return f"{cell:.{4 if abs(cell) >= 100 else 3}g}" if isinstance(cell, float) else printable(str(cell))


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
