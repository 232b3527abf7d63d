"""What one step asks of a GPU, found without one: its launches, and what the compiler makes of each Triton program.

    python benchmarks/launches.py helm-v2 --card sm_90 --dtype bfloat16

The step runs on the `meta` device, where any read of a value raises. These are counts, not measurements.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torchlopt
from torchlopt.learned.kernels import dispatch, tensor_table
from torchlopt.learned.rule import RULES


class Launch(NamedTuple):
    """A Triton program's launch, or with `program` None, an operation of torch."""

    name: str
    program: Any = None
    arguments: tuple[Any, ...] = ()
    constants: dict[str, Any] = {}  # noqa: RUF012


class Compiled(NamedTuple):
    """Loads are counted in the PTX. A wide one moves 16 bytes. `spilled` is bytes of stack. AMD gives only `shared`."""

    shared: int
    tensor_memory_columns: int = 0
    registers: int = 0
    spilled: int = 0
    wide_loads: int = 0
    loads: int = 0
    tensor_core_products: int = 0


class _Operations(TorchDispatchMode):
    def __init__(self, launches: list[Launch]) -> None:
        super().__init__()
        self._launches = launches

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        written = args[0] if result is None else result
        first = written[0] if isinstance(written, list | tuple) and written else written
        does_work = not (func.is_view or "empty" in func.name() or "_unsafe_view" in func.name())
        if isinstance(first, torch.Tensor) and first.is_meta and does_work:
            self._launches.append(Launch(func.name()))
        return result


def _meta_params(shapes: Sequence[Sequence[int]], dtype: torch.dtype) -> list[torch.nn.Parameter]:
    params = [torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta")) for shape in shapes]
    for param in params:
        param.grad = torch.empty_like(param)
    return params


def launches_of_a_step(
    make: Callable[[list[torch.nn.Parameter]], Any], shapes: Sequence[Sequence[int]], dtype: torch.dtype = torch.float32
) -> list[Launch]:
    """Those of an optimizer's second step. A multi-tensor operation counts once."""
    params = _meta_params(shapes, dtype)
    launches: list[Launch] = []

    def record(program: Any, programs: int, *arguments: Any, **constants: Any) -> None:
        if programs:
            launches.append(Launch(program.fn.__name__, program, arguments, constants))

    optimizer, loss = make(params), torch.empty((), device="meta")
    with dispatch.triton_anywhere(), mock.patch.object(tensor_table, "launch", record):
        optimizer.step(lambda: loss)
        launches.clear()
        with _Operations(launches):
            optimizer.step(lambda: loss)
    return launches


def mean_plain_launches(
    make: Callable[..., Any], shapes: Sequence[Sequence[int]], dtype: torch.dtype = torch.float32
) -> float:
    """Of a step of Helm's plain path, over the 8 steps after the first 8."""
    params = _meta_params(shapes, dtype)
    launches: list[Launch] = []
    optimizer = make(params, fused=False)
    for step in range(16):
        with _Operations(launches if step >= 8 else []):
            optimizer.step()
    return len(launches) / 8


def compile_for(launch: Launch, card: str) -> Compiled:
    """As a launch on a card such as "sm_90" or "gfx942" would. It needs a process in which the interpreter is off."""
    import triton
    from triton.backends.compiler import GPUTarget

    is_amd = card.startswith("gfx")
    target = GPUTarget("hip", card, 64 if card[3] == "9" else 32) if is_amd else GPUTarget("cuda", int(card[3:]), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: card, get_current_stream=id, get_current_target=lambda: target)
    )
    kernel = launch.program.run(*launch.arguments, grid=(1,), warmup=True, **launch.constants)
    if is_amd:
        return Compiled(kernel.metadata.shared)
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = (int(re.findall(rf"{name}:(\d+)", usage)[0]) for name in ("REG", "STACK"))
    loads = re.findall(r"ld\.global\S*|cp\.async\.c[ag]\S* [^;]*", kernel.asm["ptx"])
    wide = sum(bool(re.search(r"v4\.[bf]32|v2\.b64|\], (0x10|16)\b", load)) for load in loads)
    memory = kernel.metadata.shared, kernel.metadata.tmem_size or 0
    return Compiled(*memory, registers, stack, wide, len(loads), kernel.asm["ptx"].count("mma"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rule", help="helm-v2, or the name of a rule, which gets its default sizes")
    parser.add_argument("--card", default="sm_90")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    rule = RULES.get(options.rule)
    weights: Any = options.rule if rule is None else (rule(), rule().init(torch.Generator()))
    shapes = [(8192, 768), (768,), (130, 67), (67,), (64, 32, 3, 3)]
    launches = launches_of_a_step(
        lambda params: torchlopt.LearnedOptimizer(params, weights, 100), shapes, getattr(torch, options.dtype)
    )
    print(f"{len(launches)} launches, for aligned and odd tensors together")
    for launch in launches:
        if launch.program is not None:
            print(launch.name, launch.constants, compile_for(launch, options.card), flush=True)


if __name__ == "__main__":
    main()
