"""A user's CSV file as a table. What could be read in two ways is refused, with the option that settles it."""

import os
from collections.abc import Sequence
from contextlib import closing, suppress

import numpy as np
import torch
from torch import Tensor

from torchlopt._files import existing_file, naming
from torchlopt.tasks.data.csv_column import FEW_LEVELS, NUMBER, Column, DecimalCommaError
from torchlopt.tasks.data.csv_rows import header_and_rows, plain
from torchlopt.tasks.data.files import text_lines
from torchlopt.tasks.tables import TableData, split_rows, standardised

MAX_CELLS = 2**29


def load_csv(
    path: str | os.PathLike[str],
    target: str,
    *,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    classify: bool | None = None,
    decimal_comma: bool = False,
    encoding: str | None = None,
) -> TableData:
    """Predict the column `target` from the others. Words become one column for each; all columns are standardised.

    The header is the first line that names `target`, with commas, semicolons, tabs or bars between the names.
    Unnamed columns at the left are a saved index, and are left out.

    Args:
        ignore: Columns to leave out.
        categorical: Columns to read as words even though they hold numbers.
        classify: Whether the target holds classes. By default words do, and numbers do not.
        decimal_comma: Numbers are written as 1,5. Needed only where the first such could be thousands, as 1,500 could.
        encoding: By default UTF-8, or else UTF-16 with a byte order mark or Windows' cp1252.
    """
    path, goal_key = existing_file(path, "Set the data's path to a CSV file."), plain(str(target))

    def read(decimal_comma: bool) -> TableData:
        with closing(text_lines(path, encoding)) as lines:
            header, rows = header_and_rows(lines, str(target))
            places = _places(header)
            ignored, words = (_chosen(header, names) for names in (ignore, categorical))
            is_classes = True if goal_key in words else classify
            goal = Column(header[places[goal_key]].strip(), bool(is_classes), decimal_comma)
            inputs = {
                place: Column(header[place].strip(), key in words, decimal_comma)
                for key, place in places.items()
                if key not in (*ignored, goal_key)
            }
            if not inputs:
                raise ValueError(f"It has no column to predict {target!r} from. Separate columns with commas.")
            named = [*inputs.items(), (places[goal_key], goal)]
            unnamed = [place for place in range(min(places.values()), len(header)) if place not in places.values()]
            for line, cells in rows:
                for place, column in named:
                    column.add(cells[place], line)
                for place in filter(cells.__getitem__, unnamed):
                    raise ValueError(f"Column {place + 1} has no name. Remove it, or give it a name of its own.")
        return _table(path.stem, list(inputs.values()), *_targets(goal, is_classes))

    with naming(path):
        try:
            return read(decimal_comma)
        except DecimalCommaError:
            # A file that also has decimal points fails again, and then the first complaint is the clearer.
            with suppress(ValueError):
                return read(decimal_comma=True)
            raise


def _places(header: list[str]) -> dict[str, int]:
    places: dict[str, int] = {}
    for place, key in enumerate(map(plain, header)):
        if key and places.setdefault(key, place) != place:
            raise ValueError(f"Column {place + 1} repeats the name {header[place]!r}. Remove it, or rename it.")
    return places


def _chosen(header: list[str], names: Sequence[str]) -> set[str]:
    keys = {plain(str(name)) for name in ([names] if isinstance(names, str) else names)}
    if unknown := sorted(keys - set(map(plain, header))):
        raise ValueError(f"It has no column {unknown[0]!r}. Choose from {list(filter(None, map(str.strip, header)))}.")
    return keys


def _targets(column: Column, classify: bool | None) -> tuple[Tensor, int | None]:
    words, values = sorted(column.words), column.codes() if column.words else np.asarray(column.numbers)
    if "" in words:
        raise ValueError(column.complaint("", column.words[""][1], "so that row has no class. Remove it."))
    if words and classify is False:
        raise ValueError(f"The target {column.name!r} holds {words[0]!r}, which is not a number. Drop classify=false.")
    if words and all(map(NUMBER.fullmatch, words)):
        values = np.array(words, np.float64)[values]
    if len(distinct := np.unique(values)) < 2:
        raise ValueError(f"The target {column.name!r} is the same in every line. Choose a target that varies.")
    if classify is None and not words and len(distinct) <= FEW_LEVELS and (distinct % 1 == 0).all():
        raise ValueError(
            f"The target {column.name!r} takes {len(distinct)} whole values, which may be classes or amounts. "
            "Set the data's classify to true or false."
        )
    return torch.from_numpy(distinct.searchsorted(values) if words else values), len(distinct) if words else None


def _table(name: str, columns: list[Column], y: Tensor, classes: int | None) -> TableData:
    order, cut = split_rows(len(y))
    widths = [len(column.words) or 1 for column in columns]
    if (cells := len(y) * sum(widths)) > MAX_CELLS:
        raise ValueError(f"Its words expand to {cells:,} numbers, and the limit is {MAX_CELLS:,}. Ignore a column.")
    # Each column gives up its float64 values before the result is allocated.
    parts = [_shuffled(column, order, cut) for column in columns]
    x = torch.empty(len(y), sum(widths), dtype=torch.float32)
    for block, part in zip(x.split(widths, 1), parts, strict=True):
        if part.is_floating_point():
            block[:, 0] = part
        else:
            _write_standardised_one_hot(block, part.long(), cut)
    y = y[order] if classes else standardised(y[order, None], cut)
    return TableData(name, classes, (x[:cut], y[:cut]), (x[cut:], y[cut:]))


def _shuffled(column: Column, order: Tensor, cut: int) -> Tensor:
    if column.words:
        return torch.from_numpy(column.codes())[order]
    numbers, column.numbers = column.numbers, column.numbers[:0]
    return standardised(torch.from_numpy(np.asarray(numbers))[order], cut)


def _write_standardised_one_hot(block: Tensor, codes: Tensor, cut: int) -> None:
    mean = codes[:cut].bincount(minlength=block.shape[1]).double() / cut
    spread = (mean * (1 - mean) * cut / (cut - 1)).sqrt()
    absent, present = (((value - mean) / torch.where(spread > 0, spread, 1)).float() for value in (0, 1))
    block.copy_(absent).scatter_(1, codes[:, None], present[codes, None])
