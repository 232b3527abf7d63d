"""helm-v1, untuned, beside tuned peers. Each part prints a table of docs/helm-v1.md.

python benchmarks/helm.py held_out --celo amoudgl/celo       (or a path to Celo's theta.state)
python benchmarks/helm.py validation --weights outputs/helm/weights.safetensors
python benchmarks/helm.py reach                              wider, longer and shorter runs, and distilgpt2
python benchmarks/helm.py step                               the cost of a training step

The peers' tuning trials are kept under --trials, and are not repeated.
"""

import argparse
import functools
import json
import math
import statistics
import time
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import torch
from omegaconf import OmegaConf

import torchlopt
from torchlopt._random import stream
from torchlopt.experiments.launch import build_task
from torchlopt.experiments.loop import Training
from torchlopt.experiments.optimizers import build_optimizer, build_schedule
from torchlopt.experiments.sweep import suite
from torchlopt.tasks import ModuleTask

Start = Callable[[ModuleTask, torch.nn.Module, int, int], Training]
SEEDS = (0, 1, 2)


class Problem(NamedTuple):
    label: str
    task: Callable[[], ModuleTask]
    steps: int
    middle_lr: float = 0.01


class Outcome(NamedTuple):
    train_loss: float
    valid_loss: float
    seconds: float


def config(group: str, name: str, **changes: Any) -> Any:
    text = resources.files("torchlopt.conf").joinpath(group, f"{name}.yaml").read_text()
    return OmegaConf.merge(OmegaConf.create(text), changes)


def problem(name: str, steps: int | None = None, middle_lr: float = 0.01, **changes: Any) -> Problem:
    task = config("task", name, **changes)
    label = " ".join([name, *(f"{key}={value}" for key, value in changes.items())])
    return Problem(label, functools.cache(lambda: build_task(task, 0)), steps or task.benchmark.steps, middle_lr)


def peer(name: str, lr: float) -> Start:
    settings = config("optimizer", name, lr=lr)
    return lambda task, module, steps, seed: Training(
        task, module, build_optimizer(settings, task, module), build_schedule(settings, steps), seed
    )


def learned(weights: Any, lr: float | None = None, fused: bool = True) -> Start:
    def start(task: ModuleTask, module: torch.nn.Module, steps: int, seed: int) -> Training:
        optimizer = torchlopt.LearnedOptimizer(module.parameters(), weights, steps, lr=lr, fused=fused)
        return Training(task, module, optimizer, None, seed)

    return start


def run(problem: Problem, start: Start, seed: int) -> Outcome:
    task = problem.task()
    training = start(task, task.make_module(stream(seed, "module")), problem.steps, seed)
    began = time.perf_counter()
    training.advance(problem.steps)
    seconds, losses = time.perf_counter() - began, training.final_losses(20)
    train_loss, valid_loss = (loss if math.isfinite(loss) else math.inf for loss in losses.values())
    return Outcome(train_loss, valid_loss, seconds)


def tuned(problem: Problem, name: str, reach: int, folder: Path) -> tuple[float, Outcome]:
    """The best of rates a factor of 2 apart, on the first seed. The grid grows until the best is inside it."""
    folder.mkdir(parents=True, exist_ok=True)

    def trial(power: int) -> Outcome:
        lr = problem.middle_lr * 2.0**power
        path = folder / f"{problem.label} {problem.steps} {name} {lr}.json"
        if not path.exists():
            path.write_text(json.dumps(run(problem, peer(name, lr), SEEDS[0])))
        return Outcome(*json.loads(path.read_text()))

    low, high = -reach, reach
    while (best := min(range(low, high + 1), key=lambda power: trial(power).train_loss)) in (low, high):
        if trial(best).train_loss == 0:
            break
        low, high = min(low, best - 1), max(high, best + 1)
    return problem.middle_lr * 2.0**best, trial(best)


def race(problems: list[Problem], ours: dict[str, Start], trials: Path) -> None:
    """Medians over the seeds, with each seed's training loss in brackets. The optimizers take turns."""
    for each in problems:
        rates = {name: tuned(each, name, 3, trials)[0] for name in ("adamw", "muon")}
        starts = ours | {f"{name}, lr {lr:g}": peer(name, lr) for name, lr in rates.items()}
        rounds = [{name: run(each, start, seed) for name, start in starts.items()} for seed in SEEDS]
        for name in starts:
            train, valid, seconds = zip(*(outcomes[name] for outcomes in rounds), strict=True)
            cells = [f"{statistics.median(values):.4g}" for values in (train, valid, seconds)]
            print("", each.label, name, *cells, f"({', '.join(f'{x:.4g}' for x in train)})", sep=" | ", flush=True)


def distilgpt2() -> ModuleTask:
    import pydoc_data.topics

    import transformers

    name = "distilbert/distilgpt2"
    text = "\n".join(dict.fromkeys(pydoc_data.topics.topics.values()))
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    train, valid = ((rows[:, :-1], rows[:, 1:]) for rows in tokens.unfold(0, 33, 32).tensor_split([-400]))

    def loss(output: Any, targets: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), targets.flatten())

    return ModuleTask(transformers.AutoModelForCausalLM.from_pretrained(name), loss, train, 4, valid_data=valid)


def reach_problems() -> list[Problem]:
    """Ten times the widest layers and the longest episode of meta-training, and its shortest episode."""
    return [
        problem("fashion_deep_mlp", 200, 0.0025, hidden_sizes=[1920, 1920]),
        problem("docs_small_transformer", 200, 0.0025, width=320, heads=5),
        problem("docs_small_transformer", 20_000, layers=1),
        *(problem(name, 50) for name, role in suite().items() if role == "validation"),
        Problem("distilgpt2", functools.cache(distilgpt2), 50, 0.0002),
    ]


def reach(problems: list[Problem], weights: Any, trials: Path) -> None:
    """One seed."""
    for each in problems:
        lr, outcome = tuned(each, "adamw", 1, trials)
        untrained = peer("adamw", 0.0)(each.task(), each.task().make_module(stream(SEEDS[0], "module")), 1, 0)
        rows = {"before training": tuple(untrained.final_losses(20).values()), f"adamw, lr {lr:g}": outcome[:2]}
        for factor in (1, 0.1) if each.label == "distilgpt2" else (1,):
            rows[f"helm, lr {factor:g}"] = run(each, learned(weights, factor), SEEDS[0])[:2]
        for name, losses in rows.items():
            print("", each.label, each.steps, name, *(f"{loss:.4g}" for loss in losses), sep=" | ", flush=True)


def step_cost(weights: Any) -> None:
    """Whole training steps, in turns of 20, so that the rarer work of every tenth step counts."""
    starts = {"adamw": peer("adamw", 0.001), "helm": learned(weights), "muon": peer("muon", 0.001)}
    starts["helm, plain"] = learned(weights, fused=False)
    for name in ("code_transformer", "docs_small_transformer", "mnist_vit", "docs_transformer"):
        task = problem(name, 1).task()
        trainings = {key: start(task, task.make_module(stream(0)), 10_000, 0) for key, start in starts.items()}
        times: dict[str, list[float]] = {key: [] for key in starts}
        for _ in range(41):
            for key, training in trainings.items():
                began = time.perf_counter()
                training.advance(20)
                times[key].append((time.perf_counter() - began) / 20)
        medians = {key: statistics.median(values[1:]) for key, values in times.items()}
        cells = [f"{key} {1e3 * value:.2f} ms ({value / medians['adamw']:.2f})" for key, value in medians.items()]
        print("", name, *cells, sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["held_out", "validation", "training", "reach", "step"])
    parser.add_argument("--weights", default="helm-v1")
    parser.add_argument("--celo", help="Celo's published weights")
    parser.add_argument("--only", nargs="+", default=[""], help="problems whose label holds one of these words")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--trials", type=Path, default=Path("outputs/helm_trials"))
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.set_flush_denormal(True)
    rule, theta = torchlopt.learned.load(arguments.weights)
    if arguments.part == "step":
        return step_cost((rule, theta))

    def chosen(problems: list[Problem]) -> list[Problem]:
        return [each for each in problems if any(word in each.label for word in arguments.only)]

    if arguments.part == "reach":
        return reach(chosen(reach_problems()), (rule, theta), arguments.trials)
    ours = {"helm": learned((rule, theta)), "helm, untrained": learned((rule, rule.init(torch.Generator())))}
    if arguments.celo:
        ours["celo"] = learned(torchlopt.learned.load(arguments.celo))
    race(chosen([problem(name) for name, role in suite().items() if role == arguments.part]), ours, arguments.trials)


if __name__ == "__main__":
    main()
