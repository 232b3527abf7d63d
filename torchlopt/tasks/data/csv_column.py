"""A column of a CSV file, kept as numbers while it is read: its values, or a code for each word."""

import re
import warnings
from array import array

import numpy as np

MAX_LEVELS = 1000
FEW_LEVELS = 20
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII)
_DIGIT = re.compile(r"\d")
# Q1, 3rd and >50K, but not 72 kg, EUR 1.50, 1e5 or a date.
_LABEL = re.compile(r"(?!\W*\d+\s)(?!.*\d[.,:/]\d)(?!.*\d,? \d{4}).*[^\W\d_]")
# No separator of thousands stands before other than three digits, or after a lone zero or four digits.
_SURE_DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d*,\d+(e[-+]?\d+)?", re.ASCII)
_MISSING = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "?", "-"])
_SWAP_MARKS = str.maketrans(",.", ".,")


class DecimalCommaError(ValueError):
    """A cell such as 1,5, which is a number only with a decimal comma."""


class Column:
    """Its first cell decides between numbers and words, unless `as_words` has."""

    def __init__(self, name: str, as_words: bool, decimal_comma: bool) -> None:
        self.name, self._as_words, self._decimal_comma = name, as_words, decimal_comma
        self.numbers, self._codes = array("d"), array("H")
        # For each word, its code and the line where it first stands.
        self.words: dict[str, tuple[int, int]] = {}

    def add(self, cell: str, line: int) -> None:
        """Take the next cell, in its plain spelling."""
        number = cell.translate(_SWAP_MARKS) if self._decimal_comma else cell
        if self._as_words or not NUMBER.fullmatch(number):
            if cell not in self.words:
                self._add_word(cell, line)
            self._codes.append(self.words[cell][0])
        elif self.words:
            raise self._no_number(next(iter(self.words)))
        elif abs(value := float(number)) > 1e150:
            raise ValueError(self.complaint(cell, line, "which is too large. Correct it."))
        else:
            self.numbers.append(value)

    def codes(self) -> np.ndarray:
        """Each row's word, numbered in alphabetical order."""
        labels = [] if self._as_words else list(filter(_DIGIT.search, self.words))
        # Categories repeat, and identifiers and amounts with a unit hardly do.
        is_lettered = all(label[0].isalpha() for label in labels)
        if len(labels) > min(max(len(self._codes) // 2, 4), MAX_LEVELS if is_lettered else FEW_LEVELS):
            raise self._no_number(labels[0])
        for word, (_, line) in self.words.items():
            if (bare := word.rstrip(".,;")) != word and bare in self.words:
                problem = f"which counts as another word than {bare[:40]!r}. Correct it if they are one."
                warnings.warn(self.complaint(word, line, problem), stacklevel=2)
        ranks = np.argsort([self.words[word][0] for word in sorted(self.words)])
        return ranks.astype(np.int16)[np.asarray(self._codes)]

    def complaint(self, cell: str, line: int, problem: str) -> str:
        """Where a cell is, and what is wrong with it."""
        return f"Line {line} has {cell[:40]!r} in column {self.name!r}, {problem}"

    def _add_word(self, cell: str, line: int) -> None:
        self.words[cell] = len(self.words), line
        if not self._as_words and cell in _MISSING:
            cure = "Fill it in, or list the column under the data's ignore."
            raise ValueError(self.complaint(cell, line, f"a missing value. {cure}"))
        is_word = not _DIGIT.search(cell) or (_LABEL.match(cell) and not NUMBER.fullmatch(cell))
        if not self._as_words and (self.numbers or not is_word):
            raise self._no_number(cell)
        if len(self.words) > MAX_LEVELS:
            raise ValueError(
                f"Column {self.name!r} has more different words or classes than the limit of {MAX_LEVELS:,}. "
                "List it under the data's ignore, or if it is a target of amounts, drop classify."
            )

    def _no_number(self, cell: str) -> ValueError:
        problem = (
            f"which is not a plain number like {'-1234,5' if self._decimal_comma else '-1234.5'}. Correct it, or set "
            "the data's decimal_comma, or list the column under its categorical or ignore."
        )
        kind = DecimalCommaError if _SURE_DECIMAL_COMMA.fullmatch(cell) else ValueError
        return kind(self.complaint(cell, self.words[cell][1], problem))
