"""Measurements that are made once, and kept in a JSON file."""

import json
import time
from collections.abc import Callable
from pathlib import Path

from torchlopt._files import write_atomically

Scores = dict[str, float]


class StoredRuns:
    """Scores by the run's name. A script that is stopped goes on where it was."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.scores: dict[str, Scores] = json.loads(path.read_text()) if path.exists() else {}

    def get(self, name: str, run: Callable[[], Scores]) -> Scores:
        if name not in self.scores:
            start = time.process_time()
            self.scores[name] = {key: float(f"{value:.5g}") for key, value in run().items()}
            print(name, self.scores[name], f"{time.process_time() - start:.0f} s", flush=True)
            lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(self.scores.items())]
            write_atomically(self._path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())
        return self.scores[name]
