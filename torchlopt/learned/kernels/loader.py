"""The C++ kernel, called through ctypes. The records packed here mirror csrc/call.h."""

import ctypes
import functools
import struct
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from torchlopt.learned.rules.elementwise.passes import Passes

_INTERFACE_VERSION = 2
_TENSOR = struct.Struct("=7Q12q2d")
_CALL = struct.Struct("=Q5qQ3d2QqQ")
_CELO = struct.Struct("=6Q4q3d")
_NETWORKS = struct.Struct("=Q2qQ4qd")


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
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0


class CPUPasses(Passes):
    """The three passes in C++."""

    def __enter__(self) -> Self:
        loaded = library()
        assert loaded is not None
        self._library, features = loaded, self._features
        records = [
            _TENSOR.pack(
                *operand.addresses, *operand.storage, *operand.geometry, offset, operand.lr, operand.weight_decay
            )
            for operand, offset in zip(self._operands, self.sum_offsets, strict=False)
        ]
        self._records = ctypes.create_string_buffer(b"".join(records))
        call = _CALL.pack(
            *(ctypes.addressof(self._records), len(self._operands), self._particles, features.kind),
            *(self._shape.hidden_size, "previous_moments" in self._reads),
            *(self._decays.data_ptr(), features.grad_clip, features.rms_eps, features.norm_eps),
            *(self.sums.data_ptr(), self.moments.data_ptr(), torch.get_num_threads(), torch_thread_team()),
        )
        self._plan = ctypes.c_void_p(_checked(self._library.torchlopt_plan(call) or -1))
        return self

    def __exit__(self, *_: object) -> None:
        self._library.torchlopt_free(self._plan)

    def sum_squares(self) -> bool:
        return bool(_checked(self._library.torchlopt_sum_squares(self._plan)))

    def accumulate(self, taken: Tensor | bool) -> None:
        _checked(self._library.torchlopt_accumulate(self._plan))

    def steer_celo(self, arrays: Sequence[Tensor], counts: Sequence[int], numbers: Sequence[float]) -> Tensor:
        """After the second pass, each operand's gain. The arguments are in the order of `CeloController`."""
        gains = torch.empty(len(self._operands), dtype=torch.float32, device="cpu")
        addresses = [array.data_ptr() for array in (*arrays, self.moments, gains)]
        _checked(self._library.torchlopt_steer_celo(_CELO.pack(*addresses, len(gains), *counts, *numbers)))
        return gains

    def _apply(self, networks: Tensor, gains: Tensor) -> None:
        record = _NETWORKS.pack(
            *(networks.data_ptr(), networks.stride(1), networks.stride(0)),
            *(gains.data_ptr(), gains.stride(1), gains.stride(0)),
            *self._shape,
        )
        _checked(self._library.torchlopt_apply(self._plan, record))


def step_helm(call: bytes) -> bool:
    """Run a packed `HelmCall`, and return whether the gradients were finite."""
    loaded = library()
    assert loaded is not None
    return bool(_checked(loaded.torchlopt_step_helm(call)))


def _checked(status: int) -> int:
    if status == -1:
        raise MemoryError("torchlopt's CPU kernel ran out of memory.")
    return status
