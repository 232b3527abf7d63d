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

from torchlopt.learned.features import DECAY_COUNT, Features
from torchlopt.learned.kernels.operands import STORAGE, Operand
from torchlopt.learned.network import NetworkShape

_INTERFACE_VERSION = 1
_TENSOR = struct.Struct("=7Q13q2d")
_CALL = struct.Struct("=Q3qQ3d2QqQ")
_NETWORKS = struct.Struct("=Q2qQ4qd")
_MOMENTS = 38


def instruction_sets() -> list[str]:
    """Those that this processor can run, best first. PyTorch decides, so ATEN_CPU_CAPABILITY lowers it."""
    wider = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(torch.backends.cpu.get_cpu_capability(), [])
    return [*wider, "baseline"]


def open_library(instruction_set: str) -> ctypes.CDLL:
    """Load one build of the kernel, or raise `OSError`."""
    loaded = ctypes.CDLL(str(Path(__file__).with_name(f"libstep_{instruction_set}.so")))
    for name in ("interface_version", "sum_squares", "accumulate", "apply"):
        getattr(loaded, f"torchlopt_{name}").restype = ctypes.c_int64
    loaded.torchlopt_plan.restype = ctypes.c_void_p
    if loaded.torchlopt_interface_version() != _INTERFACE_VERSION:
        raise OSError("it was built from another version of the source")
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
def _torch_thread_team() -> int:
    """The address of `GOMP_parallel` in the OpenMP runtime that PyTorch runs on, or 0."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0


class Passes:
    """One step over all operands and particles. Call the three passes in order, inside `with`.

    Shards of a tensor add up `sums` after the first pass, and `moments` after the second.
    """

    def __init__(self, features: Features, operands: Sequence[Operand], decays: Tensor) -> None:
        loaded = library()
        assert loaded is not None
        self._library, self._features, self._operands = loaded, features, operands
        self._particles = particles = operands[0].particles
        if decays.numel() != particles * DECAY_COUNT or any(operand.particles != particles for operand in operands):
            raise ValueError("The weights and the parameters differ in their number of particles.")
        self._decays = decays.contiguous()
        records, sums, slices = [], 0, 0
        for operand in operands:
            geometry = operand.geometry
            records.append(
                _TENSOR.pack(
                    operand.param.data_ptr(),
                    operand.grad.data_ptr(),
                    *[0 if value is None else value.data_ptr() for value in operand.state],
                    0,
                    STORAGE[operand.param.dtype],
                    STORAGE[operand.grad.dtype],
                    *geometry,
                    sums,
                    operand.lr,
                    operand.weight_decay,
                )
            )
            sums += particles * geometry.slices * sum(geometry.sums)
            slices += geometry.slices
        self._records = ctypes.create_string_buffer(b"".join(records))
        self.sums = torch.empty(sums, dtype=torch.float32, device="cpu")
        self.moments = torch.empty(slices * particles, _MOMENTS, dtype=torch.float64, device="cpu")

    def __enter__(self) -> Self:
        features = self._features
        call = _CALL.pack(
            *(ctypes.addressof(self._records), len(self._operands), self._particles, features.kind),
            *(self._decays.data_ptr(), features.grad_clip, features.rms_eps, features.norm_eps),
            *(self.sums.data_ptr(), self.moments.data_ptr(), torch.get_num_threads(), _torch_thread_team()),
        )
        self._plan = ctypes.c_void_p(_checked(self._library.torchlopt_plan(call) or -1))
        return self

    def __exit__(self, *_: object) -> None:
        self._library.torchlopt_free(self._plan)

    def sum_squares(self) -> bool:
        """Fill `sums`, and return whether the gradients are finite. No state changes."""
        return bool(_checked(self._library.torchlopt_sum_squares(self._plan)))

    def accumulate(self) -> None:
        """Step the accumulators, and fill `moments`."""
        _checked(self._library.torchlopt_accumulate(self._plan))

    def apply(self, shape: NetworkShape, networks: Tensor, gains: Tensor) -> None:
        """Step the parameters. `networks` and `gains` lead with the particles' axes, then 1 or one per operand."""
        size, tensors = shape.packed_size(self._features.count), len(self._operands)
        networks = networks.reshape(self._particles, -1, size).float().contiguous().expand(-1, tensors, -1)
        gains = gains.reshape(self._particles, -1).float().expand(-1, tensors)
        record = _NETWORKS.pack(
            *(networks.data_ptr(), networks.stride(1), networks.stride(0)),
            *(gains.data_ptr(), gains.stride(1), gains.stride(0)),
            *shape,
        )
        _checked(self._library.torchlopt_apply(self._plan, record))
        # Without this, backward through an older graph would use the new values and not notice.
        torch.autograd.graph.increment_version([tensor for operand in self._operands for tensor in operand.written])
        for operand in self._operands:
            operand.write_back()


def _checked(status: int) -> int:
    if status == -1:
        raise MemoryError("torchlopt's CPU kernel ran out of memory.")
    return status
