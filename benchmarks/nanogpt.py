"""nanoGPT's CPU recipe under AdamW and Helm: the validation loss, and the time of the whole run.

    python benchmarks/nanogpt.py tinyshakespeare.txt --seeds 0 1 2 --optimizers AdamW Helm Helm-int8

A GPT-2 of 4 layers, 128 wide, takes 2,000 steps on 12 x 64 characters. The last tenth of the text is held out.
The optimizers take turns, on the same batches and from the same weights.
"""

import argparse
import copy
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchlopt

WIDTH, LAYERS, HEADS, CONTEXT, BATCH, STEPS, STEPS_IN_TURN = 128, 4, 4, 64, 12, 2000, 40


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.qkv, self.attention_out = nn.Linear(WIDTH, 3 * WIDTH, False), nn.Linear(WIDTH, WIDTH, False)
        self.up, self.mlp_out = nn.Linear(WIDTH, 4 * WIDTH, False), nn.Linear(4 * WIDTH, WIDTH, False)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norms[0](x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.up(self.norms[1](x))))


class GPT(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(characters, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
        self.head = nn.Linear(WIDTH, characters, bias=False)
        self.head.weight = self.tokens.weight
        for name, param in self.named_parameters():
            if param.ndim == 2:
                nn.init.normal_(param, 0, 0.02 / math.sqrt(2 * LAYERS) if "_out" in name else 0.02)

    def forward(self, rows: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.tokens(rows[:, :-1]) + self.places.weight))
        return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def adamw(model: nn.Module) -> Callable[[], None]:
    """At its best rate, with a warm-up of 5%, a linear decay and clipping."""
    params = list(model.parameters())
    groups = [{"params": [p for p in params if p.ndim == axes], "weight_decay": 0.1 * (axes - 1)} for axes in (1, 2)]
    optimizer = torch.optim.AdamW(groups, 0.004, (0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min((t + 1) / (0.05 * STEPS), 1 - t / STEPS))

    def step() -> None:
        nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        schedule.step()

    return step


def helm(model: nn.Module, momentum_dtype: torch.dtype | None = None) -> Callable[[], None]:
    return torchlopt.Helm(model, STEPS, momentum_dtype=momentum_dtype).step


OPTIMIZERS: dict[str, Callable[[nn.Module], Callable[[], None]]] = {
    "AdamW": adamw,
    "Helm": helm,
    "Helm-bfloat16": partial(helm, momentum_dtype=torch.bfloat16),
    "Helm-int8": partial(helm, momentum_dtype=torch.int8),
}


def race(path: Path, names: list[str], seed: int, device: torch.device) -> dict[str, tuple[float, float]]:
    """For each optimizer, the validation loss and the seconds of training."""
    characters, text = torch.tensor(list(path.read_bytes())).unique(return_inverse=True)
    train, valid = text.to(device).tensor_split([len(text) * 9 // 10])
    torch.manual_seed(seed)
    first, windows = GPT(len(characters)).to(device), train.unfold(0, CONTEXT + 1, 1)
    models = {name: copy.deepcopy(first) for name in names}
    steps, seconds = {name: OPTIMIZERS[name](models[name]) for name in names}, dict.fromkeys(names, 0.0)
    clock = time.thread_time if device.type == "cpu" else time.perf_counter
    for turn in torch.randint(len(windows), (STEPS, BATCH)).to(device).split(STEPS_IN_TURN):
        for name, model in models.items():
            began = clock()
            for starts in turn:
                model.zero_grad()
                model(windows[starts]).backward()
                steps[name]()
            torch.get_device_module(device).synchronize()
            seconds[name] += clock() - began
    with torch.no_grad():
        rows = valid.unfold(0, CONTEXT + 1, CONTEXT)
        losses = {name: sum(len(each) * models[name](each).item() for each in rows.split(64)) for name in names}
    return {name: (losses[name] / len(rows), seconds[name]) for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=["AdamW", "Helm"])
    parser.add_argument("--device", type=torch.device, default="cpu")
    given = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for seed in given.seeds:
        for name, (loss, seconds) in race(given.text, given.optimizers, seed, given.device).items():
            print(f"seed {seed}, {name}: loss {loss:.4f} in {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
