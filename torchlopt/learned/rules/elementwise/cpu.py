"""The per-element rules' passes in C++. The records packed here mirror csrc/call.h."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from torchlopt.learned.kernels import loader
from torchlopt.learned.rules.elementwise.passes import Passes

_TENSOR = struct.Struct("=7Q12q2d")
_CALL = struct.Struct("=Q5qQ3d2QqQ")
_CELO = struct.Struct("=6Q4q3d")
_NETWORKS = struct.Struct("=Q2qQ4qd")


class CPUPasses(Passes):
    """The three passes in C++."""

    def __enter__(self) -> Self:
        loaded = loader.library()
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
            *(self.sums.data_ptr(), self.moments.data_ptr(), torch.get_num_threads(), loader.torch_thread_team()),
        )
        self._plan = ctypes.c_void_p(loader.checked(self._library.torchlopt_plan(call) or -1))
        return self

    def __exit__(self, *_: object) -> None:
        self._library.torchlopt_free(self._plan)

    def sum_squares(self) -> bool:
        return bool(loader.checked(self._library.torchlopt_sum_squares(self._plan)))

    def accumulate(self, taken: Tensor | bool) -> None:
        loader.checked(self._library.torchlopt_accumulate(self._plan))

    def steer_celo(self, arrays: Sequence[Tensor], counts: Sequence[int], numbers: Sequence[float]) -> Tensor:
        """After the second pass, each operand's gain. The arguments are in the order of `CeloController`."""
        gains = torch.empty(len(self._operands), dtype=torch.float32, device="cpu")
        addresses = [array.data_ptr() for array in (*arrays, self.moments, gains)]
        loader.checked(self._library.torchlopt_steer_celo(_CELO.pack(*addresses, len(gains), *counts, *numbers)))
        return gains

    def _apply(self, networks: Tensor, gains: Tensor) -> None:
        record = _NETWORKS.pack(
            *(networks.data_ptr(), networks.stride(1), networks.stride(0)),
            *(gains.data_ptr(), gains.stride(1), gains.stride(0)),
            *self._shape,
        )
        loader.checked(self._library.torchlopt_apply(self._plan, record))
