"""Loading the C++ kernel, which is called through ctypes."""

import ctypes
import functools
import warnings
from pathlib import Path

import torch

from torchlopt._internals import TORCH_LIBRARY

_INTERFACE_VERSION = 9


def instruction_sets() -> list[str]:
    """Those that this processor can run, best first. PyTorch decides, so ATEN_CPU_CAPABILITY lowers it."""
    wider = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(torch.backends.cpu.get_cpu_capability(), [])
    return [*wider, "baseline"]


def open_library(instruction_set: str) -> ctypes.CDLL:
    """Load one build of the kernel, or raise `OSError`."""
    loaded = ctypes.CDLL(str(Path(__file__).with_name(f"libstep_{instruction_set}.so")))
    if loaded.torchlopt_interface_version() != _INTERFACE_VERSION:
        raise OSError("it was built from another version of the source")
    for name in ("sum_squares", "accumulate", "apply", "steer_celo", "step_helm"):
        getattr(loaded, f"torchlopt_{name}").restype = ctypes.c_int64
    loaded.torchlopt_plan.restype = ctypes.c_void_p
    return loaded


@functools.cache
def library() -> ctypes.CDLL | None:
    """The best build that loads. If none does, warn, once."""
    for instruction_set in instruction_sets():
        try:
            return open_library(instruction_set)
        except OSError as error:
            cause = error
    warnings.warn(
        f"torchlopt's CPU kernel is not available ({cause}), so learned optimizers run their plain torch code, "
        "which is many times slower. Install a C++17 compiler (g++ or clang++), then reinstall torchlopt with "
        "`pip install --force-reinstall --no-deps --no-cache-dir`.",
        RuntimeWarning,
        stacklevel=2,
    )
    return None


@functools.cache
def torch_thread_team() -> int:
    """The address of `GOMP_parallel` in the OpenMP runtime that PyTorch runs on, or 0."""
    try:
        return ctypes.cast(ctypes.CDLL(TORCH_LIBRARY).GOMP_parallel, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0


def checked(status: int) -> int:
    """What a function of the library returned, unless it ran out of memory."""
    if status == -1:
        raise MemoryError("torchlopt's CPU kernel ran out of memory.")
    return status
