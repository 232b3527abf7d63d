"""The tables by which one launch serves many tensors. Only the addresses of parameters and gradients ever change."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlopt import _cuda_graph


class Addresses:
    """Where this step's tensors lie: `table[2 * i]` is parameter i, and `table[2 * i + 1]` its gradient."""

    def __init__(self, tensors: int, device: torch.device) -> None:
        self.table = torch.zeros(2 * tensors, dtype=torch.int64, device=device)

    def update(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        """Call it at each step: `zero_grad` frees the gradients, and a replay writes the addresses of its own."""
        _cuda_graph.write_(self.table, [each.data_ptr() for pair in zip(params, grads, strict=True) for each in pair])


class Tasks(NamedTuple):
    """One launch: for each program a row `(job, part of that job)`."""

    table: Tensor
    programs: int


def number_tasks(jobs: Sequence[int], parts: Sequence[int], device: torch.device) -> Tasks:
    """A task for each of the `parts[i]` parts of the job numbered `jobs[i]`."""
    numbers, counts = (torch.tensor(side, dtype=torch.int64, device="cpu") for side in (jobs, parts))
    total = sum(parts)
    firsts = (counts.cumsum(0) - counts).repeat_interleave(counts, output_size=total)
    rows = numbers.repeat_interleave(counts, output_size=total), torch.arange(total, device="cpu") - firsts
    return Tasks(_cuda_graph.to_device(torch.stack(rows, 1).int(), device), total)


def upload(rows: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """A table that does not change after binding."""
    return _cuda_graph.to_device(torch.tensor(rows, dtype=dtype, device="cpu"), device)


def launch(program: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Start a Triton program. Every launch comes through here, where it can be counted or compiled for any GPU."""
    if programs:
        program[(programs,)](*arguments, **constants)
