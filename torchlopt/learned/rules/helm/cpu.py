"""Helm's step as one call of the C++ kernel. The records packed here mirror csrc/helm_call.h."""

import ctypes
import struct

import torch
from torch import Tensor

from torchlopt.learned.kernels import loader
from torchlopt.learned.kernels.interface import STORAGE, Binding, Kernel, Phases, own_count, own_entry
from torchlopt.learned.rules.helm.controller import packed_weights
from torchlopt.learned.rules.helm.shapes import checked_horizon, checked_matrix_shape

MAX_HIDDEN_SIZE, _BLOCK = 256, 64
_TENSOR = struct.Struct("=3Q4qQ")
_CALL = struct.Struct("=5Q4qQ")


class CPUHelm(Kernel):
    """It serves whole tensors."""

    @classmethod
    def serves(cls, binding: Binding) -> bool:
        return binding.rule._block == _BLOCK and super().serves(binding)

    def __init__(self, binding: Binding, params: list[Tensor], grads: list[Tensor]) -> None:
        super().__init__(binding, params, grads)
        device, count, sizes = binding.device, own_count(binding), binding.step_sizes
        num_steps = checked_horizon(own_entry(binding.model, "num_steps", device), count)
        records, table = [], sizes.table.data_ptr()
        for param, grad, state, row in zip(params, grads, binding.states, sizes.rows, strict=True):
            matrix = checked_matrix_shape(param, state, _BLOCK, binding.particle_axes)
            entries = [own_entry(state, name, device).data_ptr() for name in ("history", "factors", "signals")]
            records.append(_TENSOR.pack(*entries, STORAGE[param.dtype], STORAGE[grad.dtype], *matrix, table + 16 * row))
        self._records = ctypes.create_string_buffer(b"".join(records))
        self._layout = struct.Struct(f"={2 * len(params)}Q")
        self._addresses = ctypes.create_string_buffer(self._layout.size)
        self._weights = packed_weights(binding.theta, binding.particle_axes, device)
        self._call = _CALL.pack(
            *map(ctypes.addressof, (self._records, self._addresses)),
            *map(Tensor.data_ptr, (self._weights, count, num_steps)),
            *(len(params), count.numel(), binding.rule.hidden_size, binding.guard is not None),
            loader.torch_thread_team(),
        )

    def reload_theta(self) -> None:
        self._weights.copy_(packed_weights(self.binding.theta, self.binding.particle_axes, self._weights.device))

    def phases(self, params: list[Tensor], grads: list[Tensor], loss: Tensor | None) -> Phases:
        guard, library = self.binding.guard, loader.library()
        assert library is not None
        if guard is None or guard.allows(True, loss):
            self._layout.pack_into(self._addresses, 0, *map(Tensor.data_ptr, params), *map(Tensor.data_ptr, grads))
            finite = loader.checked(library.torchlopt_step_helm(self._call, ctypes.c_int64(torch.get_num_threads())))
            if guard is not None:
                guard.allows(bool(finite), None)
        yield from ()
