"""A progress bar for a pass over a data set. The core does not depend on tqdm."""

import operator
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic
from typing import Any

_QUIET_SECONDS, _REDRAW_SECONDS = 1.0, 0.2
_CELLS = 20


@contextmanager
def counted(batches: Iterable[Any], title: str, is_shown: bool | None) -> Iterator[Iterable[Any]]:
    """`batches`, with a bar on standard error. With None, only on a terminal and only if they take long."""
    if not (sys.stderr and sys.stderr.isatty() if is_shown is None else is_shown):
        yield batches
        return
    bar = _Bar(title, operator.length_hint(batches), 0.0 if is_shown else _QUIET_SECONDS)
    try:
        yield bar.follow(batches)
    finally:
        bar.close()


class _Bar:
    def __init__(self, title: str, total: int, delay: float) -> None:
        self._title, self._total, self._done, self._width = title, total, 0, 0
        self._start = monotonic()
        self._next_draw = self._start + delay

    def follow(self, batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            if monotonic() >= self._next_draw:
                self._draw()
            yield batch
            self._done += 1

    def close(self) -> None:
        if self._width or monotonic() >= self._next_draw:
            self._draw("\n")

    def _draw(self, end: str = "") -> None:
        seconds, done, total = monotonic() - self._start, self._done, self._total
        line = f"{done} batches, {_clock(seconds)}"
        # A loader's length may be missing, or only a guess.
        if total and done <= total:
            line = f"[{'#' * (_CELLS * done // total):{_CELLS}}] {done}/{total} batches, {_clock(seconds)}"
            line += f", {_clock(seconds * (total - done) / done)} left" if 0 < done < total else ""
        line = f"{self._title}: {line}".ljust(self._width)
        print(f"\r{line}", end=end, file=sys.stderr, flush=True)
        self._width, self._next_draw = len(line), monotonic() + _REDRAW_SECONDS


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
