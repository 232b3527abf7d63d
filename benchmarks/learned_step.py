"""The time and memory of a learned optimizer's step, against torch.optim.Adam's in the same run.

    python benchmarks/learned_step.py [adafac] [steered] [sizes] [--device cuda] [--threads N]

It needs only the core package: no Hydra and no network.
"""

import argparse
import ctypes
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch.optim import Optimizer

import torchlopt
from torchlopt import learned
from torchlopt.learned.kernels import loader

Shapes = list[tuple[int, ...]]
Build = Callable[[Iterable[torch.Tensor]], Optimizer]
ADAM: dict[str, Build] = {
    "Adam": torch.optim.Adam,
    "Adam, fused=True": lambda params: torch.optim.Adam(params, fused=True),
}


def gpt2_small() -> Shapes:
    width = 768
    block: Shapes = [(width,)] * 4
    for inputs, outputs in ((width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)):
        block += [(inputs, outputs), (outputs,)]
    return [(50257, width), (1024, width), *block * 12, (width,), (width,)]


def resnet18() -> Shapes:
    convolutions: Shapes = [(64, 3, 7, 7), *[(64, 64, 3, 3)] * 4]
    for width in (128, 256, 512):
        convolutions += [(width, width // 2, 3, 3), (width, width // 2, 1, 1), *[(width, width, 3, 3)] * 3]
    return [*(each for shape in convolutions for each in (shape, shape[:1], shape[:1])), (1000, 512), (1000,)]


def drop_in(rule: learned.Rule, fused: bool = True) -> Build:
    weights = rule, rule.init(torch.Generator().manual_seed(0))
    # The small lr keeps untrained weights from blowing the parameters up. It costs what any other would.
    return lambda params: torchlopt.LearnedOptimizer(params, weights, num_steps=10_000, lr=1e-3, fused=fused)


def resident_bytes(field: str) -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return 1024 * int(line.split()[1])


def extra_bytes(step: Callable[[], float], device: torch.device) -> float:
    """How far one step lifts the memory in use above where it stood. On a CPU this needs Linux and glibc."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (AttributeError, OSError):
        return float("nan")
    before = resident_bytes("VmRSS")
    step()
    return resident_bytes("VmHWM") - before


def timed_step(optimizer: Optimizer, device: torch.device) -> Callable[[], float]:
    loss = torch.ones((), device=device)

    def step() -> float:
        start = time.perf_counter()
        optimizer.step(lambda: loss)  # type: ignore[arg-type, return-value]
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    return step


def compare(title: str, shapes: Shapes, builds: dict[str, Build], device: torch.device) -> None:
    """Optimizers take turns, so that a slow spell of the machine falls on all alike."""
    generator = torch.Generator().manual_seed(0)
    params = [torch.nn.Parameter(0.02 * torch.randn(shape, generator=generator).to(device)) for shape in shapes]
    for param in params:
        param.grad = 0.01 * torch.randn(param.shape, generator=generator).to(device)
    count = sum(param.numel() for param in params)
    steps = {name: timed_step(build(params), device) for name, build in (ADAM | builds).items()}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(2 if count > 5e7 else 5):
        for name, step in steps.items():
            step()
            seconds[name] += [step() for _ in range(2 if count > 5e7 or "plain" in name else 5)]
    print(f"\n{title}: {len(params)} tensors, {count:,} parameters")
    print(f"{'':34}{'ms':>9}{'ns/param':>10}{'x Adam':>8}{'extra memory':>14}")
    for name, step in steps.items():
        median = statistics.median(seconds[name])
        ratio, memory = median / statistics.median(seconds["Adam"]), extra_bytes(step, device) / (4 * count)
        print(f"{name:34}{1e3 * median:9.2f}{1e9 * median / count:10.2f}{ratio:8.2f}{memory:14.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["adafac", "steered", "sizes"])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    device = options.device
    where = (
        torch.cuda.get_device_name()
        if device.type == "cuda"
        else f"{options.threads} threads, {loader.instruction_sets()[0]}"
    )
    print(f"torch {torch.__version__}, {where}; the median step")
    celo = {"Celo": drop_in(learned.Celo())}
    if "adafac" in options.parts:
        fused = {f"AdafacMLP, hidden {size}": drop_in(learned.AdafacMLP(size)) for size in (4, 32)}
        plain = {
            f"AdafacMLP, hidden {size}, plain path": drop_in(learned.AdafacMLP(size), fused=False) for size in (4, 32)
        }
        compare("One 2048x1024 matrix", [(2048, 1024)], fused | plain, device)
        compare("GPT-2 small", gpt2_small(), fused, device)
    if "steered" in options.parts:
        both = celo | {"VeLO, published size": drop_in(learned.VeLO(512, 256))}
        compare("GPT-2 small", gpt2_small(), both, device)
        compare("ResNet-18", resnet18(), both, device)
        compare("Small tensors", [(40, 25), (1000,)] * 100, celo, device)
    if "sizes" in options.parts:
        for count in (1, 10, 100):
            compare("Matrices of 1000x1000", [(1000, 1000)] * count, celo, device)


if __name__ == "__main__":
    main()
