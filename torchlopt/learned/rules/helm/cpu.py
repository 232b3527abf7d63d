"""Helm's step as one call of the C++ kernel. The records packed here mirror csrc/helm_call.h."""

import ctypes
import struct
from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from torchlopt.learned.kernels import loader
from torchlopt.learned.kernels.interface import STORAGE, Binding, Kernel, Phases, own_count, own_entry
from torchlopt.learned.rules.helm.controller import packed_weights
from torchlopt.learned.rules.helm.shapes import checked_horizon, checked_matrix_shape

MAX_HIDDEN_SIZE, _BLOCK = 256, 64
_TENSOR = struct.Struct("=3Q4qQ")


class OneCall(Kernel):
    """What the kernels of both designs share. They serve whole tensors."""

    _function: ClassVar[str]

    def __init__(self, binding: Binding, params: list[Tensor], grads: list[Tensor]) -> None:
        super().__init__(binding, params, grads)
        count, sizes = own_count(binding), binding.step_sizes
        model, rows = self._model_entries(binding), (sizes.table.data_ptr() + 16 * row for row in sizes.rows)
        records = [self._record(*each) for each in zip(params, grads, binding.states, rows, strict=True)]
        self._records = ctypes.create_string_buffer(b"".join(records))
        self._layout = struct.Struct(f"={2 * len(params)}Q")
        self._addresses = ctypes.create_string_buffer(self._layout.size)
        self._weights = packed_weights(binding.theta, binding.particle_axes, binding.device)
        self._call = struct.pack(
            f"=4Q4q{1 + len(model)}Q",
            *map(ctypes.addressof, (self._records, self._addresses)),
            *map(Tensor.data_ptr, (self._weights, count)),
            *(len(params), count.numel(), binding.rule.hidden_size, binding.guard is not None),
            loader.torch_thread_team(),
            *map(Tensor.data_ptr, model),
        )

    def reload_theta(self) -> None:
        self._weights.copy_(packed_weights(self.binding.theta, self.binding.particle_axes, self._weights.device))

    def phases(self, params: list[Tensor], grads: list[Tensor], loss: Tensor | None) -> Phases:
        guard, step = self.binding.guard, getattr(loader.library(), self._function)
        if guard is None or guard.allows(True, loss):
            self._layout.pack_into(self._addresses, 0, *map(Tensor.data_ptr, params), *map(Tensor.data_ptr, grads))
            finite = loader.checked(step(self._call, ctypes.c_int64(torch.get_num_threads())))
            if guard is not None:
                guard.allows(bool(finite), None)
        yield from ()

    @abstractmethod
    def _model_entries(self, binding: Binding) -> list[Tensor]:
        """Those that end the call's record."""

    @abstractmethod
    def _record(self, param: Tensor, grad: Tensor, state: dict[str, Tensor], step_size: int) -> bytes:
        """Of one tensor. `step_size` is the address of its group's lr and weight_decay."""


class CPUHelm(OneCall):
    """For blocks of 64."""

    _function = "torchlopt_step_helm"

    @classmethod
    def serves(cls, binding: Binding) -> bool:
        return binding.rule._block == _BLOCK and super().serves(binding)

    def _model_entries(self, binding: Binding) -> list[Tensor]:
        return [checked_horizon(own_entry(binding.model, "num_steps", binding.device), own_count(binding))]

    def _record(self, param: Tensor, grad: Tensor, state: dict[str, Tensor], step_size: int) -> bytes:
        matrix = checked_matrix_shape(param, state, _BLOCK, self.binding.particle_axes)
        entries = [own_entry(state, name, param.device).data_ptr() for name in ("history", "factors", "signals")]
        return _TENSOR.pack(*entries, STORAGE[param.dtype], STORAGE[grad.dtype], *matrix, step_size)
