"""Meta-training's speed against jitted JAX in the same run, and how its cost scales.

python benchmarks/meta_training.py jax        (needs: pip install jax, and Fashion-MNIST)
python benchmarks/meta_training.py scaling
python benchmarks/meta_training.py backprop
"""

import argparse
import multiprocessing
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch

import torchlopt
from torchlopt import learned, meta, tasks

PAIRS, WINDOW, BATCH_SIZE = 8, 20, 128
RULE = learned.AdafacMLP(hidden_size=32)


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def outer_step(
    rule: learned.Rule, estimators: list[meta.GradientEstimator], device: torch.device | str = "cpu"
) -> Callable[[], None]:
    """A function that takes the next outer step, resets and the outer optimizer included."""
    learner = meta.SingleMachineGradientLearner(rule, estimators, torchlopt.adam(3e-4), device=device)
    state = [learner.init(key := torch.Generator().manual_seed(0))]

    def run() -> None:
        state[0] = learner.update(state[0], key)[0]

    return run


def estimator_of(
    task: tasks.Task,
    name: str = "TruncatedPES",
    pairs: int = PAIRS,
    steps: int = WINDOW,
    rule: learned.Rule = RULE,
    **options: Any,
) -> meta.GradientEstimator:
    """On staggered episodes of 1,000 steps. The options are the step's."""
    lengths = meta.NeverEndingTruncationSchedule() if name == "FullES" else meta.ConstantTruncationSchedule(1000)
    family = tasks.single_task_to_family(task)
    step = meta.VectorizedLOptTruncatedStep(
        family, rule, lengths, pairs, random_initial_iteration_offset=1000, **options
    )
    return getattr(meta, name)(step, meta.ConstantTruncationSchedule(steps) if name == "FullES" else steps)


def our_window(
    task: tasks.Task, *arguments: Any, device: torch.device | str = "cpu", **options: Any
) -> Callable[[], None]:
    return outer_step(options.get("rule", RULE), [estimator_of(task, *arguments, **options)], device)


def jax_window(task: tasks.Task, data: tasks.ImageData, layout: str, pairs: int = PAIRS) -> Callable[[], None]:
    import jax_pes

    theta = {name: value.numpy() for name, value in RULE.init(torch.Generator().manual_seed(0)).items()}
    params = [value.t().numpy() for value in task.init(torch.Generator()).values()]
    arrays = data.train[0].flatten(1).numpy(), data.train[1].numpy()
    return jax_pes.make_window(theta, params, arrays, pairs, WINDOW, BATCH_SIZE, layout)


def race(makers: dict[str, Callable[[], Callable[[], None]]], rounds: int) -> dict[str, tuple[float, float]]:
    """The median seconds of each, and those of its set-up. They take turns, so that a slow spell falls on all alike."""
    runs, first = {}, {}
    for name, make in makers.items():
        start = time.perf_counter()
        runs[name] = make()
        runs[name]()
        first[name] = time.perf_counter() - start
    turns = [{name: seconds(run) for name, run in runs.items()} for _ in range(rounds)]
    medians = {name: statistics.median(turn[name] for turn in turns) for name in runs}
    return {name: (median, first[name] - median) for name, median in medians.items()}


def print_race(title: str, found: dict[str, tuple[float, float]], steps: int) -> None:
    first = next(iter(found))
    print(f"\n{title:22}{'ms/inner step':>15}{f'x {first}':>16}{'set-up and compile, s':>23}")
    for name, (median, set_up) in found.items():
        print(f"{name:22}{1e3 * median / steps:15.2f}{median / found[first][0]:16.2f}{set_up:23.1f}", flush=True)


def check_same_rule(theta: dict[str, torch.Tensor], layout: str) -> None:
    import jax_pes

    transform, arrays = RULE.opt_fn(theta), {name: value.numpy() for name, value in theta.items()}
    for param in (torch.randn(6, 4), torch.randn(5)):
        update, _ = transform.update(param.sin(), transform.init(param), param)
        p, g = jax_pes.jnp.asarray(param.numpy()), jax_pes.jnp.asarray(param.sin().numpy())
        stepped, _ = jax_pes.rule_step(arrays, p, g, jax_pes.init_state(p), jax_pes.jnp.zeros(()), layout)
        np.testing.assert_allclose(stepped, param + update, rtol=0, atol=1e-6)


def against_jax() -> None:
    import jax_pes

    theta = RULE.init(torch.Generator().manual_seed(0))
    for library in ("torchlopt", "jax"):
        start_python = partial(subprocess.run, [sys.executable, "-c", f"import {library}"], check=True)
        print(f"import {library}: {seconds(start_python):.1f} s")
    print(f"PES, {PAIRS} pairs, windows of {WINDOW}, batch {BATCH_SIZE}")
    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}, jax {jax_pes.jax.__version__}")
    for layout in ("stacked", "folded"):
        check_same_rule(theta, layout)
    for data, width, rounds in ((tasks.load_digits(), 32, 41), (tasks.load_fashion_mnist(), 128, 7)):
        task = tasks.image_mlp(data, [width], BATCH_SIZE)
        makers = {
            "torchlopt": partial(our_window, task),
            "torchlopt, compiled": partial(our_window, task, compile=True),
        }
        makers |= {f"JAX, {layout}": partial(jax_window, task, data, layout) for layout in ("stacked", "folded")}
        print_race(task.name, race({**makers}, rounds), WINDOW)


def backprop() -> None:
    task = tasks.image_mlp(tasks.load_digits(), [32], BATCH_SIZE)
    window = partial(our_window, task, "TruncatedGrad", rule=learned.MLP(8))
    print_race(
        "TruncatedGrad, MLP(8)", race({"compiled": partial(window, compile=True), "autograd": window}, 9), WINDOW
    )


def peak_megabytes(estimator: str, steps: int) -> float:
    our_window(tasks.image_mlp(tasks.load_digits(), [256], BATCH_SIZE), estimator, steps=steps)()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def scaling() -> None:
    print("Peak memory of a fresh process in MB, for unrolls of 20 and of 500 steps (64-256-10 on digits)")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for estimator in ("TruncatedPES", "ESSingle", "TruncatedES", "FullES"):
            print(f"{estimator:14}", *(f"{peak:8.0f}" for peak in pool.map(peak_megabytes, [estimator] * 2, (20, 500))))
    print("\nPES's time per inner step in ms (64-32-10 on digits)")
    task = tasks.image_mlp(tasks.load_digits(), [32], BATCH_SIZE)
    for pairs in (8, 80, 800):
        window = our_window(task, pairs=pairs, steps=5)
        window()
        print(f"{pairs:4} pairs {1e3 * statistics.median(seconds(window) for _ in range(3)) / 5:8.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["jax", "scaling", "backprop"])
    {"jax": against_jax, "scaling": scaling, "backprop": backprop}[parser.parse_args().part]()
