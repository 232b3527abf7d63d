"""What Helm costs beside fused AdamW on a CPU: a whole training step of a Llama, and the state for GPT-2.

python benchmarks/helm_step.py
"""

import copy
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from kfac_transformers import language_model

import torchlopt
from torchlopt.experiments.muon import Muon

OPTIMIZERS: dict[str, Callable[[torch.nn.Module], Any]] = {
    "AdamW": lambda model: torch.optim.AdamW(model.parameters(), 1e-3, fused=True),
    "Helm": torchlopt.Helm,
    "Muon": lambda model: Muon(model, 1e-3),
}
# A turn holds one renewal of Helm's roots. The first steps, which renew them more often, are left out.
STEPS_IN_TURN, TURNS, EARLY_TURNS = 8, 15, 4


def step_seconds(rows: int) -> dict[str, float]:
    """Medians of this thread's CPU time. The optimizers take turns, on batches of `rows` x 64 tokens."""
    start, batches, _ = language_model()
    tokens = torch.cat([batch["input_ids"] for batch in batches]).split(rows)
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


def state_bytes(name: str) -> int:
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    for param in model.parameters():
        param.grad = torch.empty_like(param)
    optimizer = torchlopt.Helm(model) if name == "Helm" else torch.optim.AdamW(model.parameters())
    optimizer.step()
    return sum(value.nbytes for state in optimizer.state.values() for value in state.values())


def main() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    print(f"State on GPT-2, over AdamW's: {state_bytes('Helm') / state_bytes('AdamW'):.2f}")
    for rows in (16, 32):
        seconds = step_seconds(rows)
        cells = [f"{name} {1e3 * each:.0f} ms ({each / seconds['AdamW']:.2f})" for name, each in seconds.items()]
        print(f"{rows * 64} tokens", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
