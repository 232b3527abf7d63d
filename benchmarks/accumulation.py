"""`MultiSteps` against a hand-written accumulation loop on the ConvNet, in turns within one run.

python benchmarks/accumulation.py
"""

import statistics
import time
from collections.abc import Callable

import torch

import torchlopt
from torchlopt.tasks.models import losses, networks

K, ROUNDS = 4, 25


def window(wrapped: bool, batch_size: int) -> tuple[Callable[[], None], Callable[[], float]]:
    """One window of training, and the optimizer's bytes as a multiple of the parameters'."""
    model = networks.convnet((1, 28, 28), (16, 32, 64), 10)
    x, y = torch.rand(batch_size, 1, 28, 28), torch.randint(10, (batch_size,))
    inner = torch.optim.AdamW(model.parameters())
    optimizer = torchlopt.MultiSteps(inner, K) if wrapped else inner

    def run() -> None:
        for number in range(K):
            loss = losses.cross_entropy(model(x), y)
            (loss if wrapped else loss / K).backward()
            if wrapped or number == K - 1:
                optimizer.step()
                optimizer.zero_grad()

    def copies() -> float:
        held = [value for entries in optimizer.state_dict()["state"].values() for value in entries.values()]
        return sum(value.nbytes for value in held if torch.is_tensor(value)) / sum(p.nbytes for p in model.parameters())

    return run, copies


def main() -> None:
    for batch_size in (32, 128):
        loops = [window(wrapped, batch_size) for wrapped in (False, True)]
        times: list[list[float]] = [[], []]
        for _ in range(ROUNDS):
            for (run, _), seconds in zip(loops, times, strict=True):
                start = time.perf_counter()
                run()
                seconds.append(time.perf_counter() - start)
        ratio = statistics.median(ours / by_hand for by_hand, ours in zip(*times, strict=True))
        extra = loops[1][1]() - loops[0][1]()
        print(f"micro-batches of {batch_size}: {ratio:.3f}x the time, {extra:.2f} more copies of the gradients")


if __name__ == "__main__":
    main()
