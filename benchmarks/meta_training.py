"""Meta-training's speed against jitted JAX in the same run, and how its cost scales.

python benchmarks/meta_training.py jax        (needs: pip install jax, and Fashion-MNIST)
python benchmarks/meta_training.py scaling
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


def our_window(
    task: tasks.Task, estimator: str = "TruncatedPES", pairs: int = PAIRS, steps: int = WINDOW, compile: bool = False
) -> Callable[[], None]:
    """A function that takes the next outer step, resets and the outer optimizer included."""
    family, key = tasks.single_task_to_family(task), torch.Generator().manual_seed(0)
    lengths = meta.NeverEndingTruncationSchedule() if estimator == "FullES" else meta.ConstantTruncationSchedule(1000)
    step = meta.VectorizedLOptTruncatedStep(
        family, RULE, lengths, pairs, random_initial_iteration_offset=1000, compile=compile
    )
    built = getattr(meta, estimator)(step, meta.ConstantTruncationSchedule(steps) if estimator == "FullES" else steps)
    learner = meta.SingleMachineGradientLearner(RULE, [built], torchlopt.adam(3e-4))
    state = [learner.init(key)]

    def run() -> None:
        state[0] = learner.update(state[0], key)[0]

    return run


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
    for data, width, rounds in ((tasks.load_digits(), 32, 15), (tasks.load_fashion_mnist(), 128, 2)):
        task = tasks.image_mlp(data, [width], BATCH_SIZE)
        params = [value.t().numpy() for value in task.init(torch.Generator()).values()]
        arrays = (
            {name: value.numpy() for name, value in theta.items()},
            params,
            (data.train[0].flatten(1).numpy(), data.train[1].numpy()),
        )
        windows, first = {}, {}
        for name in ("torchlopt", "stacked", "folded"):
            if name != "torchlopt":
                check_same_rule(theta, name)
            start = time.perf_counter()
            windows[name] = (
                our_window(task)
                if name == "torchlopt"
                else jax_pes.make_window(*arrays, PAIRS, WINDOW, BATCH_SIZE, name)
            )
            windows[name]()
            first[name] = time.perf_counter() - start
        # They take turns, so that a slow spell of the machine falls on all alike.
        turns = [{name: seconds(window) for name, window in windows.items()} for _ in range(rounds)]
        medians = {name: statistics.median(turn[name] for turn in turns) for name in windows}
        print(f"\n{task.name:16}{'ms/inner step':>15}{'x ours':>8}{'set-up and compile, s':>23}")
        for name, median in medians.items():
            label = name if name == "torchlopt" else f"JAX, {name}"
            ratio = median / medians["torchlopt"]
            print(f"{label:16}{1e3 * median / WINDOW:15.2f}{ratio:8.1f}{first[name] - median:23.1f}")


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
    parser.add_argument("part", choices=["jax", "scaling"])
    {"jax": against_jax, "scaling": scaling}[parser.parse_args().part]()
