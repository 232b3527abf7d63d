"""What `torchlopt train` adds to a bare loop on the smallest task, and how long a report of 1,000 runs takes.

python benchmarks/experiments_cost.py
"""

import itertools
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import hydra
import torch
from omegaconf import OmegaConf

from torchlopt import tasks
from torchlopt.experiments import run
from torchlopt.experiments.results import Result
from torchlopt.tasks.models.losses import cross_entropy

STEPS, ROUNDS = 9500, 7
# The task's own is built for vmap, and has three more operations.
LOSSES: dict[str, Callable[..., torch.Tensor]] = {
    "the task's loss": cross_entropy,
    "F.cross_entropy": torch.nn.functional.cross_entropy,
}


def bare_loop(loss_fn: Callable[..., torch.Tensor]) -> None:
    data = tasks.load_digits()
    x, y = data.train[0].flatten(1), data.train[1]
    model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    for _ in range(STEPS):
        rows = torch.randint(len(x), (64,))
        optimizer.zero_grad()
        loss_fn(model(x[rows]), y[rows]).backward()
        optimizer.step()


def loop_cost(folder: Path, loss_fn: Callable[..., torch.Tensor]) -> float:
    """Ours includes its set-up, the progress bar, TensorBoard's thread, the final losses and the files."""
    with hydra.initialize_config_module("torchlopt.conf", version_base="1.3"):
        config = hydra.compose("train", ["task=digits_mlp", f"steps={STEPS}", "device=cpu", "out=unused"])
    values = {str(key): value for key, value in OmegaConf.to_container(config, resolve=True).items()}  # type: ignore[union-attr]
    ratios = []
    for _ in range(ROUNDS):
        start = time.process_time()
        bare_loop(loss_fn)
        middle = time.process_time()
        run.train(Result("digits_mlp", "adam", values), folder)
        ratios.append((time.process_time() - middle) / (middle - start))
    return statistics.median(ratios)


def report_seconds(folder: Path) -> float:
    """16 tasks, 5 optimizers, 5 rates and 3 seeds, of which the first 1,000."""
    grid = itertools.product(range(3), range(16), ["adam", "b", "c", "d", "e"], [1e-4, 1e-3, 1e-2, 1e-1, 1.0])
    for number, (seed, task, name, lr) in enumerate(itertools.islice(grid, 1000)):
        config = {"task": {}, "optimizer": {"lr": lr}, "seed": seed, "steps": 25, "valid_batches": 20}
        curve = [[step, step / 5, (1 + random.random()) / step] for step in range(1, 26)]
        Result(f"task {task}", name, config, "finished", curve=curve, train_loss=curve[-1][2]).save(
            folder / str(number)
        )
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "torchlopt.experiments", "report", folder], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for name, loss_fn in LOSSES.items():
            ratio = loop_cost(Path(folder, "run"), loss_fn)
            print(f"torchlopt train takes {ratio:.3f}x the time of a bare loop with {name}")
        print(f"A report of 1,000 runs takes {report_seconds(Path(folder, 'runs')):.1f} seconds, with its imports")


if __name__ == "__main__":
    main()
