"""A user's CSV file as a table. What could be read in two ways is refused, with the option that settles it."""

import csv
import io
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from torchlopt._files import existing_file, naming
from torchlopt.tasks.data.files import read_text
from torchlopt.tasks.tables import TableData, table_data

MAX_LEVELS = 1000
MAX_CELLS = 2**29
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50
_FEW_LEVELS = 20
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII)
_MISSING = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "?", "-"])
_TOTALS = frozenset(["total", "totals", "sum", "subtotal", "grand total"])
# Zero-width spaces, the minus sign and full-width forms. NFKC would also read ten squared as 102.
_TO_ASCII = {0x200B: None, 0x2212: ord("-"), **{code + 0xFEE0: code for code in range(0x21, 0x7F)}}


class _Column(NamedTuple):
    """Cells in one spelling, and the line of each."""

    name: str
    cells: Sequence[str]
    lines: Sequence[int]

    def complaint(self, row: int, problem: str) -> ValueError:
        return ValueError(f"Line {self.lines[row]} has {self.cells[row][:40]!r} in column {self.name!r}, {problem}")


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

    Args:
        ignore: Columns to leave out.
        categorical: Columns to read as words even though they hold digits.
        classify: Whether the target holds classes. By default words do, and numbers do not.
        decimal_comma: Numbers are written as 1,5.
        encoding: By default UTF-8, or UTF-16 with a byte order mark.
    """
    path = existing_file(path, "Set the data's path to a CSV file.")
    with naming(path):
        columns = _columns(read_text(path, encoding), str(target))
        ignored, words = (_chosen(columns, names) for names in (ignore, categorical))
        goal = columns.pop(_plain(str(target)))
        kept = [column for key, column in columns.items() if key not in ignored]
        if not kept:
            raise ValueError(f"It has no column to predict {target!r} from. Separate columns with commas.")
        read = [_values(column, _plain(column.name) in words, decimal_comma) for column in kept]
        if (cells := len(goal.cells) * sum(levels or 1 for _, levels in read)) > MAX_CELLS:
            raise ValueError(f"Its words expand to {cells:,} numbers, and the limit is {MAX_CELLS:,}. Ignore a column.")
        x = np.column_stack([values[:, None] == np.arange(levels) if levels else values for values, levels in read])
        return table_data(
            path.stem, x, *_targets(goal, classify or _plain(goal.name) in words or classify, decimal_comma)
        )


def _plain(cell: str) -> str:
    return " ".join((cell if cell.isascii() else cell.translate(_TO_ASCII)).split()).casefold()


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        yield from ((reader.line_num, row) for row in reader if any(map(str.strip, row)))
    except csv.Error as error:
        raise ValueError(f"Line {reader.line_num} cannot be read ({error}). Is a quote left open before it?") from None


def _columns(text: str, target: str) -> dict[str, _Column]:
    header, rows = _header_and_rows(text, target)
    keys, lines, table = list(map(_plain, header)), [], []
    for line, row in rows:
        cells = list(map(_plain, row))
        if any(cells[len(keys) :]) or any(keys[len(cells) :]):
            raise ValueError(
                f"Line {line} has {len(row)} cells, and the header has {len(keys)}. "
                "Remove it if it is a note, and put quotes around a cell that holds the separator."
            )
        cells = (cells + [""] * len(keys))[: len(keys)]
        if cells != keys:
            lines.append(line)
            table.append(cells)
    if not table:
        raise ValueError("It has a header and no rows.")
    if next(filter(None, table[-1]), "").rstrip(":") in _TOTALS and table[0].count(table[-1][0]) == 0:
        raise ValueError(f"Line {lines[-1]} is a row of totals, which is no example. Remove it.")
    columns: dict[str, _Column] = {}
    for number, (name, key, column) in enumerate(zip(header, keys, zip(*table, strict=True), strict=True), start=1):
        if key in columns or (not key and any(column)):
            problem = f"repeats the name {name!r}" if key else "has no name, as a saved index has none"
            raise ValueError(f"Column {number} {problem}. Remove it, or give it a name of its own.")
        if key:
            columns[key] = _Column(name.strip(), column, lines)
    return columns


def _header_and_rows(text: str, target: str) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    start = "\n".join(text.split("\n", 10 * _HEADER_WITHIN)[: 10 * _HEADER_WITHIN])
    for delimiter in _DELIMITERS:
        for skipped, (_, row) in enumerate(itertools.islice(_rows(start, delimiter), _HEADER_WITHIN)):
            if sum(map(bool, map(str.strip, row))) > 1 and _plain(target) in map(_plain, row):
                return row, itertools.islice(_rows(text, delimiter), skipped + 1, None)
    first = text.strip().partition("\n")[0][:200]
    raise ValueError(
        f"No header in its first {_HEADER_WITHIN} rows names the column {target!r} beside others. It starts {first!r}. "
        "Set the data's target to a column's name, and separate the columns with commas, semicolons or tabs."
    )


def _chosen(columns: dict[str, _Column], names: Sequence[str]) -> set[str]:
    keys = {_plain(str(name)) for name in ([names] if isinstance(names, str) else names)}
    if unknown := sorted(keys - columns.keys()):
        raise ValueError(f"It has no column {unknown[0]!r}. Choose from {[c.name for c in columns.values()]}.")
    return keys


def _values(column: _Column, as_words: bool, decimal_comma: bool) -> tuple[np.ndarray, int | None]:
    """Numbers and None, or the number of each word and how many words there are."""
    cells = column.cells
    if not as_words and (gap := next((row for row, cell in enumerate(cells) if cell in _MISSING), None)) is not None:
        raise column.complaint(gap, "a missing value. Fill it in, or list the column under the data's ignore.")
    if as_words or not any(map(re.compile(r"\d").search, cells)):
        levels = {word: number for number, word in enumerate(sorted(set(cells)))}
        if len(levels) > MAX_LEVELS:
            raise ValueError(
                f"Column {column.name!r} has {len(levels):,} different words, and the limit is {MAX_LEVELS:,}. "
                "List it under the data's ignore."
            )
        return np.array([levels[cell] for cell in cells]), len(levels)
    numbers = [cell.translate({44: ".", 46: ","}) for cell in cells] if decimal_comma else cells
    if (bad := next((row for row, cell in enumerate(numbers) if not _NUMBER.fullmatch(cell)), None)) is not None:
        raise column.complaint(
            bad,
            f"which is not a plain number like {'-1234,5' if decimal_comma else '-1234.5'}. Correct it, or set the "
            "data's decimal_comma, or list the column under its categorical or ignore.",
        )
    values = np.array(numbers, np.float64)
    if abs(values).max() > 1e150:
        raise column.complaint(int(abs(values).argmax()), "which is too large. Correct it.")
    return values, None


def _targets(column: _Column, classify: bool | None, decimal_comma: bool) -> tuple[np.ndarray, int | None]:
    if classify and "" in column.cells:
        raise column.complaint(column.cells.index(""), "so that row has no class. Remove it.")
    is_numeric = all(map(_NUMBER.fullmatch, column.cells))
    values, levels = _values(column, bool(classify) and not is_numeric, decimal_comma)
    distinct, numbered = np.unique(values, return_inverse=True)
    if len(distinct) < 2:
        raise column.complaint(0, "and so has every other line. Choose a target that varies.")
    if levels and classify is False:
        raise column.complaint(0, "which is not a number. Drop classify=false.")
    if classify is None and not levels and len(distinct) <= _FEW_LEVELS and (distinct % 1 == 0).all():
        raise ValueError(
            f"The target {column.name!r} takes {len(distinct)} whole values, which may be classes or amounts. "
            "Set the data's classify to true or false."
        )
    if classify and len(distinct) > MAX_LEVELS:
        raise ValueError(f"The target has {len(distinct):,} classes, and the limit is {MAX_LEVELS:,}. Drop classify.")
    return (numbered, len(distinct)) if levels or classify else (values, None)
