"""The time and memory of a learned optimizer's step, against torch.optim.Adam's in the same run.

python benchmarks/learned_step.py [--threads N]
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch.optim import Optimizer

import torchlopt
from torchlopt.learned.kernels import cpu

Shapes = list[tuple[int, ...]]
Build = Callable[[Iterable[torch.Tensor]], Optimizer]


def gpt2_small() -> Shapes:
    width = 768
    block: Shapes = [(width,)] * 4
    for inputs, outputs in ((width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)):
        block += [(inputs, outputs), (outputs,)]
    return [(50257, width), (1024, width), *block * 12, (width,), (width,)]


def learned(rule: torchlopt.learned.Rule, fused: bool = True) -> Build:
    weights = rule, rule.init(torch.Generator().manual_seed(0))
    return lambda params: torchlopt.LearnedOptimizer(params, weights, num_steps=10_000, fused=fused)


def resident_bytes(field: str) -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return 1024 * int(line.split()[1])


def extra_memory(optimizer: Optimizer) -> int:
    """How far one step lifts the resident set above where it stood. Linux with glibc only."""
    import ctypes

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    optimizer.step()
    return resident_bytes("VmHWM") - before


def compare(title: str, shapes: Shapes, builds: dict[str, Build], rounds: int, repeats: int) -> None:
    """Optimizers take turns, so that a slow spell of the machine falls on all alike."""
    generator = torch.Generator().manual_seed(0)
    params = [torch.nn.Parameter(0.02 * torch.randn(shape, generator=generator)) for shape in shapes]
    for param in params:
        param.grad = 0.01 * torch.randn(param.shape, generator=generator)
    count = sum(param.numel() for param in params)
    optimizers = {name: build(params) for name, build in builds.items()}
    seconds: dict[str, list[float]] = {name: [] for name in builds}
    for _ in range(rounds):
        for name, optimizer in optimizers.items():
            optimizer.step()
            for _ in range(repeats):
                start = time.perf_counter()
                optimizer.step()
                seconds[name].append(time.perf_counter() - start)
    print(f"\n{title}: {len(params)} tensors, {count:,} parameters")
    print(f"{'':34}{'ms':>9}{'ns/param':>10}{'x Adam':>8}{'extra memory':>14}")
    for name, optimizer in optimizers.items():
        median = statistics.median(seconds[name])
        ratio = median / statistics.median(seconds["Adam"])
        memory = f"{extra_memory(optimizer) / (4 * count):.1%}" if Path("/proc/self/clear_refs").exists() else "-"
        print(f"{name:34}{1e3 * median:9.2f}{1e9 * median / count:10.2f}{ratio:8.2f}{memory:>14}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    torch.set_num_threads(parser.parse_args().threads)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {cpu.instruction_sets()[0]}; median step")
    builds: dict[str, Build] = {
        "Adam": torch.optim.Adam,
        "Adam, fused=True": lambda params: torch.optim.Adam(params, fused=True),
        "AdafacMLP, hidden 4": learned(torchlopt.learned.AdafacMLP(hidden_size=4)),
        "AdafacMLP, hidden 32": learned(torchlopt.learned.AdafacMLP(hidden_size=32)),
    }
    plain = {
        f"AdafacMLP, hidden {size}, plain path": learned(torchlopt.learned.AdafacMLP(hidden_size=size), fused=False)
        for size in (4, 32)
    }
    compare("One 2048x1024 matrix", [(2048, 1024)], builds | plain, rounds=4, repeats=5)
    compare("GPT-2 small", gpt2_small(), builds, rounds=2, repeats=2)


if __name__ == "__main__":
    main()
