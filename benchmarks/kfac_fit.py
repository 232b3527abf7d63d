"""`fit_curvature` and five inverse products, against curvlinops 3.0.1 in the same run, on one thread.

    pip install --no-deps curvlinops-for-pytorch==3.0.1 einconv einops linear_operator
    python benchmarks/kfac_fit.py [MODEL ...]
    python benchmarks/kfac_fit.py --memory

Both take the empirical Fisher, which has no noise, and damp exactly, so that their values can be compared.
`--memory` gives the peak memory of a fit of distilgpt2, which it downloads. It needs Linux.
"""

import argparse
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import curvlinops
import torch
from torch import Tensor, nn

from torchlopt import kfac
from torchlopt.tasks.models import networks

DAMPING, PRODUCTS, BATCHES = 1e-3, 5, 8
Batches = list[tuple[Tensor, Tensor]]


def transformer(width: int) -> nn.Module:
    """curvlinops takes only dense layers and convolutions, so the others are frozen."""
    model = nn.Sequential(networks.CharTransformer(96, 64, width, 2, 4), nn.Flatten(0, 1)).requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.requires_grad_()
    return model


def convnet(*channels: int) -> nn.Module:
    layers = networks.convnet((3, 32, 32), channels, 10)
    return nn.Sequential(*(layer for layer in layers if not isinstance(layer, nn.BatchNorm2d)))


def strided_convnet(*channels: int) -> nn.Module:
    convs = [nn.Conv2d(a, b, 3, 1 + (a != b), 1, bias=False) for a, b in itertools.pairwise((3, *channels))]
    body = (layer for conv in convs for layer in (conv, nn.GELU()))
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels[-1], 10))


def classes(*shape: int) -> tuple[Tensor, Tensor]:
    return torch.randn(shape), torch.randint(10, shape[:1])


def tokens(rows: int) -> tuple[Tensor, Tensor]:
    return torch.randint(96, (rows, 64)), torch.randint(96, (rows * 64,))


MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[], tuple[Tensor, Tensor]]]] = {
    "mlp": (lambda: networks.mlp([784, 512, 256, 10]), lambda: classes(512, 784)),
    "convnet": (lambda: convnet(32, 64, 64), lambda: classes(32, 3, 32, 32)),
    "transformer": (lambda: transformer(128), lambda: tokens(16)),
    "small_mlp": (lambda: networks.mlp([64, 64, 64, 10]), lambda: classes(128, 64)),
    "wide_transformer": (lambda: transformer(384), lambda: tokens(8)),
    # The library was not tuned on these.
    "deep_mlp": (lambda: networks.mlp([200, *[300] * 6, 10]), lambda: classes(2000, 200)),
    "wide_mlp": (lambda: networks.mlp([1500, 2000, 1000, 10]), lambda: classes(1000, 1500)),
    "strided_convnet": (lambda: strided_convnet(24, 24, 48, 48, 96, 96), lambda: classes(24, 3, 64, 64)),
    "small_transformer": (lambda: transformer(48), lambda: tokens(6)),
}


def ours(model: nn.Module, batches: Batches, vector: dict[str, Tensor], corrected: bool) -> Tensor:
    blocks = dict.fromkeys(("dense", "conv"), kfac.EKFAC if corrected else kfac.Kronecker)
    curvature = kfac.fit_curvature(model, batches, "cross_entropy", "fisher_empirical", layer_tag_to_block_cls=blocks)
    for _ in range(PRODUCTS):
        product = curvature.multiply(vector, DAMPING, power=-1)
    return nn.utils.parameters_to_vector(product[name] for name in vector)


def theirs(model: nn.Module, batches: Batches, vector: dict[str, Tensor], corrected: bool) -> Tensor:
    kind = curvlinops.EKFACLinearOperator if corrected else curvlinops.KFACLinearOperator
    options: dict[str, Any] = {"fisher_type": "empirical", "separate_weight_and_bias": False}
    options |= {"check_deterministic": False, "num_data": sum(len(x) for x, _ in batches)}
    options["num_per_example_loss_terms"] = len(batches[0][1]) // len(batches[0][0])
    params = [param for param in model.parameters() if param.requires_grad]
    curvature = kind(model, nn.CrossEntropyLoss(), params, batches, **options)
    inverse = curvlinops.KFACInverseLinearOperator(curvature, DAMPING, use_exact_damping=True)
    for _ in range(PRODUCTS):
        product = inverse @ list(vector.values())
    return nn.utils.parameters_to_vector(each.contiguous() for each in product)


def race(name: str, corrected: bool, turns: int) -> tuple[float, float, float]:
    """Our seconds, theirs, and the relative difference of the products."""
    torch.manual_seed(0)
    model, batches = MODELS[name][0]().eval(), [MODELS[name][1]() for _ in range(BATCHES)]
    vector = {key: torch.randn_like(param) for key, param in model.named_parameters() if param.requires_grad}
    seconds, products = {ours: list[float](), theirs: list[float]()}, {}
    for _, fit in itertools.product(range(turns), seconds):
        start = time.thread_time()
        products[fit] = fit(model, batches, vector, corrected)
        seconds[fit].append(time.thread_time() - start)
    difference = (products[ours] - products[theirs]).norm() / products[theirs].norm()
    return min(seconds[ours]), min(seconds[theirs]), float(difference)


def resident(field: str) -> float:
    """An entry of this process's status, in MB."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6


def peak(job: str, rows: int, length: int) -> tuple[float, float, float]:
    """The MB that distilgpt2 and `job` take at most, the MB of the factors, and the job's seconds."""
    from transformers import GPT2LMHeadModel

    torch.set_num_threads(1)
    torch.manual_seed(0)
    before, size = resident("VmRSS"), 0
    model: Any = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    model.config.use_cache = False
    batches = [(text[:, :-1], text[:, 1:]) for text in torch.randint(model.config.vocab_size, (3, rows, length + 1))]
    start = time.thread_time()
    if job == "training":
        # Plain SGD has no state, so no training step is smaller.
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        for x, y in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x).logits.flatten(0, 1), y.flatten()).backward()
            optimizer.step()
    else:
        curvature = kfac.fit_curvature(model, batches)
    most, seconds = resident("VmHWM") - before, time.thread_time() - start
    if job != "training":
        size = sum(each.nbytes for block in curvature.factors.values() for each in block.values())
    return most, size / 1e6, seconds


def compare_memory(rows: int, length: int) -> None:
    """Each job has a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        step, _, _ = pool.submit(peak, "training", rows, length).result()
        fit, factors, seconds = pool.submit(peak, "fitting", rows, length).result()
    print(f"{rows} x {length} tokens: the fit takes {fit:.0f} MB and {seconds:.1f} s, a training step {step:.0f} MB.")
    print(f"The factors are {factors:.0f} MB. The fit exceeds the step by {(fit - step) / factors:.2f} times that.")


def compare_speed(names: list[str], turns: int) -> None:
    ratios = []
    for name, corrected in itertools.product(names, (False, True)):
        own, other, difference = race(name, corrected, turns)
        ratios.append(other / own)
        kind = "EKFAC" if corrected else "K-FAC"
        times = f"{own:.3f} s against {other:.3f} s, {ratios[-1]:.2f} times"
        print(f"{name}, {kind}: {times}; values differ by {difference:.0e}", flush=True)
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--memory", action="store_true")
    given = parser.parse_args()
    torch.set_num_threads(1)
    if given.memory:
        compare_memory(2, 128)
        compare_memory(4, 256)
    else:
        compare_speed(given.models, given.turns)
