"""The header and the rows of a CSV file, one row at a time."""

import csv
import itertools
import re
from collections.abc import Iterator

Row = tuple[int, list[str]]

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50
_TOTALS = frozenset(["total", "totals", "sum", "subtotal", "grand total"])
# Zero-width spaces, the minus sign and full-width forms. NFKC would also read ten squared as 102.
_TO_ASCII = {0x200B: None, 0x2212: ord("-"), **{code + 0xFEE0: code for code in range(0x21, 0x7F)}}


def plain(cell: str) -> str:
    """One spelling for the forms that differ in case, spaces or width."""
    return " ".join((cell if cell.isascii() else cell.translate(_TO_ASCII)).split()).casefold()


def header_and_rows(lines: Iterator[str], target: str) -> tuple[list[str], Iterator[Row]]:
    """The first row that names `target`, then each example's line number and plain cells, one for each name."""
    start = list(itertools.islice(lines, 10 * _HEADER_WITHIN))
    for delimiter in _DELIMITERS:
        # Not strictly, since titles and a wrong delimiter make any quote look misplaced.
        for line, row in itertools.islice(_rows(iter(start), delimiter, strict=False), _HEADER_WITHIN):
            if sum(map(bool, map(str.strip, row))) > 1 and plain(target) in map(plain, row):
                rows = _rows(itertools.chain(start[line - 1 :], lines), delimiter, first_line=line)
                header = next(rows)[1]
                return header, _without_totals(_fitted(rows, list(map(plain, header))))
    first = "".join(start).strip().partition("\n")[0][:200]
    raise ValueError(
        f"No header in its first {_HEADER_WITHIN} rows names the column {target!r} beside others. It starts {first!r}. "
        "Set the data's target to a column's name, and separate the columns with commas, semicolons or tabs."
    )


def _rows(lines: Iterator[str], delimiter: str, first_line: int = 1, strict: bool = True) -> Iterator[Row]:
    # skipinitialspace allows spaces before a quoted cell, and nothing allows them after it.
    padding = re.compile(rf'"[^\S\n{delimiter}]+(?=[{delimiter}]|$)')
    unpadded = (padding.sub('"', text) if '"' in text else text for text in lines)
    reader, line = csv.reader(unpadded, delimiter=delimiter, skipinitialspace=True, strict=strict), first_line
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield line, row
            line = first_line + reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"The row at line {line} cannot be read ({error}). Is a quote left open there? "
            'A cell that starts with a quote must end with one, and write any other as "".'
        ) from None


def _fitted(rows: Iterator[Row], keys: list[str]) -> Iterator[Row]:
    is_numbered = False
    for number, (line, row) in enumerate(rows, start=1):
        cells = list(map(plain, row))
        if number == 1:
            # R's write.table numbers the rows, and gives that column no place in the header.
            is_numbered = cells[0] == "1" and len(cells) == len(keys) + 1 and bool(cells[-1])
        if is_numbered and cells.pop(0) != str(number):
            raise ValueError(f"The rows have a cell more than the header, and line {line} shows that it is no count.")
        if any(cells[len(keys) :]) or any(keys[len(cells) :]):
            raise ValueError(
                f"Line {line} has {len(row)} cells, and the header has {len(keys)}. "
                "Remove it if it is a note, and put quotes around a cell that holds the separator."
            )
        if (cells := (cells + [""] * len(keys))[: len(keys)]) != keys:
            yield line, cells


def _without_totals(rows: Iterator[Row]) -> Iterator[Row]:
    if (first := next(rows, None)) is None:
        raise ValueError("It has a header and no rows.")
    last = first
    for row in rows:
        yield last
        last = row
    if next(filter(None, last[1]), "").rstrip(":") in _TOTALS and last[1][0] not in first[1]:
        raise ValueError(f"Line {last[0]} is a row of totals, which is no example. Remove it.")
    yield last
