"""The memory that a step and its state need, counted without a GPU.

python benchmarks/footprint.py memory      on the meta device: GPT-2, and a table of 1,000,000 x 16
python benchmarks/footprint.py state       on the meta device: the state's bytes a parameter, for several models
"""

import argparse
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torchlopt
from torchlopt._tree import tree_leaves
from torchlopt.learned.kernels import dispatch, tensor_table
from torchlopt.optim.groups import members_of

Make = Callable[[list[torch.nn.Parameter]], Any]
Shapes = Sequence[Sequence[int]]


class _Allocations(TorchDispatchMode):
    """Follows the memory of every tensor that an operation makes on the meta device."""

    def __init__(self, existing: list[torch.Tensor]) -> None:
        super().__init__()
        self._known = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)
        self.held = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta and tensor.untyped_storage() not in self._known:
                self._known.add(storage := tensor.untyped_storage())
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


def extra_memory(make: Make, shapes: Shapes, triton: bool) -> float:
    """The most that the first two steps hold beyond the state, tables included, over the parameters' size."""
    params = [torch.nn.Parameter(torch.empty(shape, device="meta")) for shape in shapes]
    grads = [torch.empty_like(param) for param in params]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    optimizer, loss = make(params), torch.empty((), device="meta")
    allocations = _Allocations([*params, *grads])
    with dispatch.triton_anywhere(triton), mock.patch.object(tensor_table, "launch"), allocations:
        for _ in range(2):
            optimizer.step(lambda: loss)
    state = sum(value.nbytes for entries in optimizer.state.values() for value in entries.values())
    return (allocations.peak - state) / sum(param.nbytes for param in params)


def state_bytes(shapes: Shapes, dtype: torch.dtype | None = None, momentum_dtype: torch.dtype | None = None) -> float:
    """Helm's, for each element of the parameters. It takes no step, but asks for the state as a checkpointer does."""
    params = [torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta")) for shape in shapes]
    optimizer = helm([{"params": params, "pretrained": False}], momentum_dtype=momentum_dtype)
    parts = optimizer._complete_state(members_of(optimizer.param_groups))[1]
    return sum(each.nbytes for own in parts.own.values() for each in own.values()) / sum(map(math.prod, shapes))


def helm(params: Any, num_steps: int = 1000, **options: Any) -> Any:
    return torchlopt.Helm(params, num_steps, **options)


def gpt2_layer(width: int = 768) -> Shapes:
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return [*matrices, *(shape[:1] for shape in matrices), *[(width,)] * 4]


GPT2: Shapes = [(50257, 768), (1024, 768), *list(gpt2_layer()) * 12]
MEMORY_CASES: dict[str, Shapes] = {"GPT-2": GPT2, "1,000,000 x 16": [(1_000_000, 16)]}
STATE_CASES: dict[str, Shapes] = {
    "GPT-2": GPT2,
    "Llama 7B": [
        *[(32000, 4096)] * 2,
        *[*[(4096, 4096)] * 4, *[(11008, 4096)] * 2, (4096, 11008), *[(4096,)] * 2] * 32,
    ],
    "12 layers, 128 wide": list(gpt2_layer(128)) * 12,
    **{f"LoRA, rank {rank}": [(rank, 4096), (4096, rank)] * 64 for rank in (8, 16, 64)},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["memory", "state"])
    if parser.parse_args().part == "state":
        for (case, shapes), dtype in itertools.product(STATE_CASES.items(), (torch.float32, torch.bfloat16)):
            sizes = {each: round(state_bytes(shapes, dtype, each), 2) for each in (None, torch.int8, torch.float32)}
            print(f"{case}, {dtype}: AdamW {2 * dtype.itemsize}, and by momentum_dtype {sizes}")
        return
    for case, shapes in MEMORY_CASES.items():
        triton, plain = (extra_memory(helm, shapes, each) for each in (True, False))
        print(f"{case}: Triton {triton:.1%}, plain {plain:.1%}")


if __name__ == "__main__":
    main()
