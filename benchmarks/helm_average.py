"""What Helm's average of the weights costs. It prints the table of docs/averaging.md.

python benchmarks/helm_average.py
"""

import itertools
import time
from typing import Any

import torch

from torchlopt import Helm


def cost(width: int, dtype: torch.dtype) -> list[float]:
    """The average's time over that of the rest of Helm's step, in the first 100 and 1,000 steps of three layers."""
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width, dtype=dtype) for _ in range(3)))
    optimizer: Any = Helm(model, average=True)
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    optimizer.step()
    update, optimizer._after_step = optimizer._after_step, lambda: None
    seconds = torch.zeros(1000, 2, dtype=torch.float64)
    for row in seconds:
        start = time.process_time()
        optimizer.step()
        middle = time.process_time()
        update()
        row[1], row[0] = time.process_time() - middle, middle - start
    return [(seconds[:steps, 1].sum() / seconds[:steps, 0].sum()).item() for steps in (100, 1000)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    for width, dtype in itertools.product((32, 768), (torch.float32, torch.bfloat16)):
        print(f"| {width} | {dtype} |", *(f"{share:.1%} |" for share in cost(width, dtype)))
