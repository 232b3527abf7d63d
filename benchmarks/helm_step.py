"""What Helm costs beside fused AdamW on one thread of a CPU: its own step, and a whole training step of a Llama.

python benchmarks/helm_step.py
"""

import copy
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import footprint
import torch

import torchlopt
from torchlopt._random import stream
from torchlopt.experiments import real
from torchlopt.experiments.muon import Muon
from torchlopt.learned.helm.records import Signals

OPTIMIZERS: dict[str, Callable[[torch.nn.Module], Any]] = {
    "AdamW": lambda model: torch.optim.AdamW(model.parameters(), 1e-3, fused=True),
    "Helm": torchlopt.Helm,
    "Muon": lambda model: Muon(model, 1e-3),
}
SHAPES = {
    "4 layers, 160 wide": list(footprint.gpt2_layer(160)) * 4,
    "1 layer, 1,280 wide": footprint.gpt2_layer(1280),
    "64 adapters of rank 8, 4,096 wide": footprint.STATE_CASES["LoRA, rank 8"],
}
# A turn holds one renewal of Helm's roots. The first steps, which renew them more often, are left out.
STEPS_IN_TURN, TURNS, EARLY_TURNS = 8, 15, 4


def step_seconds(rows: int) -> dict[str, float]:
    """Medians of this thread's CPU time. The optimizers take turns, on batches of `rows` x 64 tokens."""
    task = real.language_model(real.python_source(), batch_size=rows, documents=50)
    start, tokens = task.make_module(stream(0)), [task.datasets.train(stream(n))["input_ids"] for n in range(100)]
    models = {name: copy.deepcopy(start) for name in OPTIMIZERS}
    optimizers = {name: OPTIMIZERS[name](model) for name, model in models.items()}
    feeds = {name: itertools.cycle(tokens) for name in OPTIMIZERS}
    times: dict[str, list[float]] = {name: [] for name in OPTIMIZERS}
    for _, name in itertools.product(range(TURNS), OPTIMIZERS):
        began = time.thread_time()
        for batch in itertools.islice(feeds[name], STEPS_IN_TURN):
            optimizers[name].zero_grad()
            models[name](input_ids=batch, labels=batch).loss.backward()
            optimizers[name].step()
        times[name].append((time.thread_time() - began) / STEPS_IN_TURN)
    return {name: statistics.median(each[EARLY_TURNS:]) for name, each in times.items()}


def own_step_seconds(shapes: footprint.Shapes, age: int, **makers: Callable[..., Any]) -> dict[str, float]:
    """Means over 32 steps, a whole period. Each Helm is told that it has already taken `age`."""
    params = [torch.nn.Parameter(0.02 * torch.randn(shape)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizers, seconds = {name: make(params) for name, make in makers.items()}, dict.fromkeys(makers, 0.0)
    for optimizer in optimizers.values():
        optimizer.step()
        for state in optimizer.state.values() if isinstance(optimizer, torchlopt.Helm) else ():
            state["tensors/signals"][Signals._fields.index("age")] = age
    for _, (name, optimizer) in itertools.product(range(4), optimizers.items()):
        began = time.thread_time()
        for _ in range(8):
            optimizer.step()
        seconds[name] += (time.thread_time() - began) / 32
    return seconds


def main() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    helms: dict[str, Any] = {"Helm": torchlopt.Helm, "int8": partial(torchlopt.Helm, momentum_dtype=torch.int8)}
    for (case, shapes), age in itertools.product(SHAPES.items(), (8, 512)):
        seconds = own_step_seconds(shapes, age, AdamW=partial(torch.optim.AdamW, fused=True), **helms)
        print(f"{case}, from step {age}", *_cells(seconds, "AdamW"), sep=" | ", flush=True)
    seconds = own_step_seconds(footprint.GPT2, 512, Helm=torchlopt.Helm, plain=partial(torchlopt.Helm, fused=False))
    print("GPT-2, from step 512", *_cells(seconds, "Helm"), sep=" | ", flush=True)
    for rows in (16, 32):
        print(f"{rows * 64} tokens", *_cells(step_seconds(rows), "AdamW"), sep=" | ", flush=True)


def _cells(seconds: dict[str, float], unit: str) -> list[str]:
    return [f"{name} {1e3 * each:.1f} ms ({each / seconds[unit]:.2f})" for name, each in seconds.items()]


if __name__ == "__main__":
    main()
