"""The peak memory of loading a user's file, against the size of the result. Linux only.

python benchmarks/load_data.py
"""

import multiprocessing
import random
import string
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torchlopt import tasks


def _files() -> Iterator[tuple[str, str]]:
    chance = random.Random(0)
    words = ["".join(chance.choices(string.ascii_lowercase, k=6)) for _ in range(1000)]
    rows = (",".join(f"{chance.gauss():.4f}" for _ in range(20)) for _ in range(140_000))
    yield "numbers.csv", "\n".join([",".join([*string.ascii_lowercase[:19], "y"]), *rows])
    yield "words.csv", "x,word,y\n" + "".join(f"{i % 7},{chance.choice(words)},{i % 97}.5\n" for i in range(100_000))
    yield "prose.txt", "\n".join(" ".join(chance.choices(words, k=10)) for _ in range(300_000))


def _peak_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def _measure(path: Path) -> None:
    before = _peak_bytes()
    if path.suffix == ".csv":
        table = tasks.load_csv(path, "y")
        tensors = [*table.train, *table.valid]
    else:
        text = tasks.load_text(path)
        tensors = [text.train, text.valid]
    sizes = path.stat().st_size, sum(tensor.nbytes for tensor in tensors), _peak_bytes() - before
    print("{}: file {:.1f} MB, result {:.1f} MB, peak {:.1f} MB".format(path.name, *(size / 1e6 for size in sizes)))


def main() -> None:
    """Load each file in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in _files():
            (path := Path(folder, name)).write_text(content)
            process = multiprocessing.get_context("spawn").Process(target=_measure, args=(path,))
            process.start()
            process.join()


if __name__ == "__main__":
    main()
