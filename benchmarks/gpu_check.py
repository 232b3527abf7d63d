"""`make gpu-check`: the CUDA tests, the benchmarks and a training run, as one table of results against targets.

    python benchmarks/gpu_check.py [part ...]

Each part is a process with a time limit, and the rows that it printed stand even if it then fails.
Without a GPU all run at toy size under Triton's interpreter, where times mean nothing and are not judged.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[1]
# Seconds on a GPU. The parts of a stage run side by side, so each that is timed has a stage to itself.
STAGES = [
    {
        "helm_tests": 160,
        "elementwise_tests": 160,
        "optimizer_tests": 160,
        "other_tests": 160,
        "meta_tests": 160,
        "training": 160,
        "counts": 160,
    },
    {"steps": 130},
    {"training_step": 45},
    {"kfac": 85},
    {"kfac_jax": 50},
    {"meta_jax": 80},
    {"meta_helm": 40},
    {"race": 90},
]
SCRIPTS = {"meta_jax": "gpu_meta.py", "meta_helm": "gpu_meta.py", "race": "gpu_race.py"}
# All stages together, unless parts are named. Few parts should need all of their own limit.
TOTAL_SECONDS = 470
# The interpreter is slow, and the machine may have two cores.
TOY_SLOWNESS = 5


class Row(NamedTuple):
    """`met` is None where there is no target, or where a toy run cannot judge it."""

    what: str
    result: str
    target: str
    met: bool | None


def run_part(name: str, command: list[str], limit: float) -> list[Row]:
    """The rows that `command` prints as JSON, and one more if it fails or runs out of time."""
    start = time.monotonic()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True)
        try:
            failure = f"exit status {status}" if (status := process.wait(limit)) else None
        except subprocess.TimeoutExpired:
            failure = f"stopped after {limit:g} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        output.seek(0)
        lines = output.read().splitlines()
    rows = [Row(*json.loads(line.removeprefix("ROW "))) for line in lines if line.startswith("ROW ")]
    is_sound = failure is None and all(row.met is not False for row in rows)
    shown = [line for line in lines if line.startswith("NOTE ")] if is_sound else lines[-80:]
    print(f"{name}: {failure or 'ran'} in {time.monotonic() - start:.0f} s", *shown, sep="\n    ", flush=True)
    return rows if failure is None else [*rows, Row(name, failure, "runs to its end", False)]


def table(rows: list[Row]) -> str:
    verdicts = {True: "met", False: "MISSED", None: ""}
    cells = [("Check", "Result", "Target", ""), *((*row[:3], verdicts[row.met]) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = [name for stage in STAGES for name in stage]
    parser.add_argument("parts", nargs="*", default=known, help=f"of {', '.join(known)}")
    chosen, has_gpu = parser.parse_args().parts, torch.cuda.is_available()
    if unknown := set(chosen) - set(known):
        parser.error(f"there is no part {unknown.pop()!r}")

    deadline = time.monotonic() + TOTAL_SECONDS if has_gpu and chosen == known else math.inf

    def run(name: str, limit: float) -> list[Row]:
        script = SCRIPTS.get(name, "gpu_parts.py")
        command = [sys.executable, str(Path(__file__).with_name(script)), name]
        if (left := deadline - time.monotonic()) < 5:
            return [Row(name, "no time was left: run it by name", "runs to its end", False)]
        return run_part(name, command, round(min(limit, left)) if has_gpu else limit * TOY_SLOWNESS)

    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="2" if has_gpu else "1")
    rows = []
    for stage in STAGES:
        names = [name for name in stage if name in chosen]
        with ThreadPoolExecutor(len(stage) if has_gpu else os.cpu_count()) as pool:
            rows += [row for found in pool.map(run, names, map(stage.get, names)) for row in found]
    where = torch.cuda.get_device_name() if has_gpu else "no GPU: toy sizes under Triton's interpreter"
    print(f"\ntorch {torch.__version__}, {where}\n{table(rows)}")
    sys.exit(any(row.met is False for row in rows))


if __name__ == "__main__":
    main()
