"""The step as one call of the C++ kernel. The records packed here mirror csrc/call.h."""

import ctypes
import functools
import struct

import torch
from torch import Tensor

from torchlopt.learned.helm import momentum
from torchlopt.learned.helm.geometry import Geometry, geometry_of_state
from torchlopt.learned.helm.steering import TABLES, Steering, programs_of
from torchlopt.learned.helm.tracing import OPERATIONS, Instruction
from torchlopt.learned.kernels import loader
from torchlopt.learned.kernels.interface import STORAGE, Binding, Kernel, Phases, own_entry

_TENSOR, _LISTED, _INSTRUCTION = struct.Struct("=6Q12qQ"), struct.Struct("=2Qq"), struct.Struct("=5if")
_DENSE = 0, 0, -1
_ENTRIES = "momentum", "momentum_scales", "trace", "row_squares", "left", "right"


class CPUHelm(Kernel):
    """It steps whole tensors."""

    takes_rows = True

    @classmethod
    def supports(cls, binding: Binding) -> bool:
        return super().supports(binding) and programs_of(binding.rule) is not None

    def __init__(self, binding: Binding, params: list[Tensor], grads: list[Tensor]) -> None:
        super().__init__(binding, params, grads)
        states, sizes = binding.states, binding.step_sizes
        geometries = [geometry_of_state(*each, binding.particle_axes) for each in zip(params, states, strict=True)]
        signals = [own_entry(state, "signals", binding.device) for state in states]
        steering = self._steering = Steering(binding, geometries, signals)
        rows = (sizes.table.data_ptr() + 16 * row for row in sizes.rows)
        self._records = ctypes.create_string_buffer(b"".join(map(_record, params, grads, states, geometries, rows)))
        self._layout = struct.Struct(f"={2 * len(params)}Q")
        self._addresses = ctypes.create_string_buffer(self._layout.size)
        self._programs = list(map(_pack_program, steering.programs))
        self._call = struct.pack(
            "=7Q7qQ",
            *map(ctypes.addressof, (self._records, self._addresses, *self._programs)),
            *map(Tensor.data_ptr, (steering.addresses, steering.weights, steering.count)),
            *(*map(len, steering.programs), len(TABLES), steering.weights.shape[-1]),
            *(len(params), steering.count.numel(), binding.guard is not None),
            loader.torch_thread_team(),
        )

    def reload_theta(self) -> None:
        self._steering.reload_theta()

    def phases(self, params: list[Tensor], grads: list[Tensor], loss: Tensor | None) -> Phases:
        guard, library = self.binding.guard, loader.library()
        assert library is not None
        if guard is not None and not guard.allows(True, loss):
            return
        self._layout.pack_into(self._addresses, 0, *map(Tensor.data_ptr, params), *map(Tensor.data_ptr, grads))
        self._steering.note_sparse(self.rows.keys())
        try:
            for number, (indices, values) in self.rows.items():
                self._list(number, values.data_ptr(), indices.data_ptr(), len(indices))
            is_finite = loader.checked(library.torchlopt_step_helm(self._call, ctypes.c_int64(torch.get_num_threads())))
        finally:
            for number in self.rows:
                self._list(number, *_DENSE)
        if guard is not None:
            guard.allows(bool(is_finite), None)
        yield from ()

    def _list(self, number: int, *fields: int) -> None:
        _LISTED.pack_into(self._records, number * (_TENSOR.size + _LISTED.size) + _TENSOR.size, *fields)


def _record(param: Tensor, grad: Tensor, state: dict[str, Tensor], geometry: Geometry, step_size: int) -> bytes:
    """Of one tensor. `step_size` is the address of its group's lr and weight_decay."""
    dtypes = {name: geometry.dtype_of(name, torch.float32) for name in _ENTRIES}
    entries = [own_entry(state, name, param.device, dtypes[name]).data_ptr() if name in state else 0 for name in dtypes]
    storages = STORAGE[param.dtype], STORAGE[grad.dtype], momentum.STORAGE[dtypes["momentum"]]
    sizes = geometry.kind, *geometry.shape, geometry.block, *geometry.widths, geometry.sample, geometry.bands
    return _TENSOR.pack(*entries, *storages, *sizes, step_size) + _LISTED.pack(*_DENSE)


@functools.lru_cache(maxsize=32)
def _pack_program(program: tuple[Instruction, ...]) -> ctypes.Array[ctypes.c_char]:
    def pack(operation: str, operands: tuple[int, ...], numbers: tuple[float, ...]) -> bytes:
        if operation == "constant":
            return _INSTRUCTION.pack(OPERATIONS.index(operation), 0, 0, 0, 0, *numbers)
        fields = [*((operands[0], len(operands)) if operation == "dot" else operands), *numbers, 0, 0, 0]
        return _INSTRUCTION.pack(OPERATIONS.index(operation), *fields[:4], 0)

    return ctypes.create_string_buffer(b"".join(pack(*each) for each in program))
