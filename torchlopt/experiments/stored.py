"""Many results in one file, a line of JSON each, so that tuned baselines need not run again."""

import dataclasses
import gzip
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from torchlopt._files import naming, write_atomically
from torchlopt.experiments.results import MAX_BYTES, Result

SUFFIX, MAX_RUNS = ".jsonl.gz", 100_000


def save(path: Path, results: Iterable[Result]) -> None:
    """Without the crashed runs, and without the folders that the runs were in."""
    if not path.name.endswith(SUFFIX):
        raise ValueError(f"The name of a file of results must end in {SUFFIX}, got {path}.")
    kept = (dataclasses.replace(run, config=run.config | {"out": None}) for run in results if run.status != "crashed")
    lines = sorted({f"{run.as_json()}\n" for run in kept})
    write_atomically(path, gzip.compress("".join(lines).encode(), mtime=0))


def load(path: Path) -> Iterator[Result]:
    """Undo `save`."""
    with naming(path), gzip.open(path) as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(MAX_BYTES), b"")):
                if number == MAX_RUNS:
                    raise ValueError(f"It has more than {MAX_RUNS:,} results, which is the limit.")
                yield Result.from_json(line)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise ValueError("It is damaged, or is not what `torchlopt report --export` writes.") from None
