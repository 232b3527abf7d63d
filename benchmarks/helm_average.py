"""Helm's average in runs that stop with no warning, on the validation tasks. It prints the tables of docs/averaging.md.

python benchmarks/helm_average.py [task ...] [--results FILE]
python benchmarks/helm_average.py --cost
"""

import argparse
import functools
import itertools
import math
import statistics
import time
from pathlib import Path
from typing import Any

import hydra
import torch
from stored_runs import Scores, StoredRuns

from torchlopt import Helm
from torchlopt._random import stream
from torchlopt.experiments.launch import build_task
from torchlopt.experiments.loop import Training

RESULTS = Path(__file__).parent / "results/helm/average.json"
# With the rate at which the search for AdamW's best begins.
SMALL = {
    "auto_mpg_mlp": 3e-4,
    "code_lstm": 0.01,
    "code_transformer": 0.01,
    "digits_convnet": 0.003,
    "docs_small_transformer": 0.01,
    "fashion_deep_mlp": 0.003,
    "fashion_small_autoencoder": 0.003,
    "mnist_autoencoder": 0.003,
    "mnist_lora": 0.003,
    "mnist_resnet": 0.003,
    "mnist_vit": 0.003,
    "photo_mlp": 0.003,
}
LARGE = {
    "docstring_encoder": 3e-4,
    "fashion_long": 3e-4,
    "fashion_resnet50": 0.003,
    "source_experts": 0.003,
    "source_lora": 0.003,
    "source_word_vectors": 0.003,
}
TASKS = SMALL | LARGE


def train(name: str, seed: int, method: str | float) -> Scores:
    """`method` is "known", "open", or AdamW's rate, which is constant after a warm-up of 5%."""
    with hydra.initialize_config_dir(str(Path(__file__).parents[1] / "conf"), version_base=None):
        config = hydra.compose("train", [f"task={name}"])
    task, steps, schedule = build_task(config.task, seed), config.steps, None
    model = task.make_module(stream(seed, "module"))
    optimizer: Any
    if isinstance(method, float):
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], method, fused=True)
        schedule = lambda step: min(1, (step + 1) / math.ceil(0.05 * steps))  # noqa: E731
    else:
        optimizer = Helm(model, steps) if method == "known" else Helm(model, average=True)
    training = Training(task, model, optimizer, schedule, seed, shuffle=config.shuffle)
    training.advance(steps)
    scores = {"loss": training.final_losses(config.valid_batches)["valid_loss"]}
    if method == "open":
        optimizer._average = None
        scores["last"] = training.final_losses(config.valid_batches)["valid_loss"]
    return scores


def compare(name: str, runs: StoredRuns) -> list[float]:
    """The median losses: with the length known, at the last step, of the average, and of the best constant AdamW."""

    def loss(method: str | float, seed: int = 0, key: str = "loss") -> float:
        label = method if isinstance(method, str) else f"adamw {method:.2g}"
        found = runs.get(f"{name}/{label}/{seed}", functools.partial(train, name, seed, method))[key]
        return found if math.isfinite(found) else math.inf

    rate = TASKS[name]
    while (best := min((rate, rate / 3, rate * 3), key=loss)) != rate:
        rate = best
    columns: list[tuple[Any, str]] = [("known", "loss"), ("open", "last"), ("open", "loss"), (rate, "loss")]
    seeds = range(3 if name in SMALL else 1)
    return [statistics.median(loss(method, seed, key) for seed in seeds) for method, key in columns]


def table(names: list[str], runs: StoredRuns) -> str:
    rows = {}
    for name in names:
        known, last, average, adamw = compare(name, runs)
        rows[f"`{name}`"] = [last / known - 1, average / known - 1, average / adamw - 1]
    rows["Median"] = list(map(statistics.median, zip(*rows.values(), strict=True)))
    lines = ["| Task | Last weights vs. length known | Average vs. length known | Average vs. constant AdamW |"]
    lines += ["|---|---|---|---|"]
    lines += [f"| {name} | {' | '.join(f'{each:+.1%}' for each in row)} |" for name, row in rows.items()]
    return "\n".join(lines)


def cost(width: int, dtype: torch.dtype) -> list[float]:
    """The average's time over that of the rest of Helm's step, in the first 100 and 1,000 steps of three layers."""
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width, dtype=dtype) for _ in range(3)))
    optimizer: Any = Helm(model, average=True)
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    optimizer.step()
    update, optimizer._after_step = optimizer._after_step, lambda: None
    seconds = torch.zeros(1000, 2, dtype=torch.float64)
    for row in seconds:
        start = time.process_time()
        optimizer.step()
        middle = time.process_time()
        update()
        row[1], row[0] = time.process_time() - middle, middle - start
    return [(seconds[:steps, 1].sum() / seconds[:steps, 0].sum()).item() for steps in (100, 1000)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--results", type=Path, default=RESULTS, help="runs that it holds are not repeated")
    parser.add_argument("--cost", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.cost:
        for width, dtype in itertools.product((32, 768), (torch.float32, torch.bfloat16)):
            print(f"| {width} | {dtype} |", *(f"{share:.1%} |" for share in cost(width, dtype)))
    else:
        print(table(arguments.tasks, StoredRuns(arguments.results)))
