"""Helm's step as one call of the C++ kernel. The records packed here mirror csrc/call.h."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchlopt._tree import Tree
from torchlopt.learned.guard import Guard
from torchlopt.learned.kernels import Backend, backend_for, loader
from torchlopt.learned.rules.elementwise.fused import FusedStep, Row
from torchlopt.learned.rules.elementwise.operands import STORAGE, readable_gradient
from torchlopt.learned.rules.helm.shapes import checked_matrix_shape
from torchlopt.learned.tensorwise import State

MAX_HIDDEN_SIZE = 256
_TENSOR = struct.Struct("=5Q4q2d")
_CALL = struct.Struct("=4Q5qQ")
_PACKING = ("hidden/w", "hidden/b", "output/w", "skip/w", "output/b")
_STATE = ("history", "factors", "signals")


class FusedHelm(FusedStep):
    """It serves whole tensors on the CPU."""

    _steps_shards = False

    def _backend_for(self, params: Sequence[Tensor]) -> Backend | None:
        return backend_for(self._rule, params) if all(param.is_cpu for param in params) else None

    @functools.cached_property
    def _weights(self) -> Tensor:
        parts = [self._theta[name].detach().flatten(self._particle_axes) for name in _PACKING]
        return torch.cat(parts, -1).to("cpu", torch.float32).contiguous()

    def _run(
        self, backend: Backend, rows: list[Row], state: Tree, loss: Tensor | None, guard: Guard | None
    ) -> tuple[Tensor | bool, State]:
        if guard is not None and not guard.allows(True, loss):
            return False, state["model"]
        leading = self._weights.shape[:-1]
        count = state["count"].to("cpu", torch.int64).contiguous()
        num_steps = state["model"]["num_steps"].to("cpu", torch.float32).contiguous()
        if not count.shape == num_steps.shape == leading:
            raise ValueError("The weights and the state differ in their number of particles.")
        operands = [_operand(row, leading) for row in rows]
        records = ctypes.create_string_buffer(b"".join([record for record, *_ in operands]))
        addresses = ctypes.addressof(records), self._weights.data_ptr(), count.data_ptr(), num_steps.data_ptr()
        counts = len(rows), count.numel(), self._rule.hidden_size, guard is not None, torch.get_num_threads()
        finite = loader.step_helm(_CALL.pack(*addresses, *counts, loader.torch_thread_team()))
        if guard is not None and not guard.allows(finite, None):
            return False, state["model"]
        # Without this, backward through an older graph would use the new values and not notice.
        torch.autograd.graph.increment_version([row.param for row in rows])
        for row, (_, param, _) in zip(rows, operands, strict=True):
            if param is not row.param:
                row.param.copy_(param)
        return True, state["model"]


def _operand(row: Row, leading: torch.Size) -> tuple[bytes, Tensor, Tensor]:
    """A tensor's record, and the contiguous parameter and gradient that it points to."""
    param, grad, state, lr, weight_decay = row
    param, grad = param.contiguous(), readable_gradient(grad, param).contiguous()
    addresses, shapes = [param.data_ptr(), grad.data_ptr()], []
    for name in _STATE:
        value = state[name]
        if value.dtype is not torch.float32 or not value.is_cpu or not value.is_contiguous():
            value = state[name] = value.to("cpu", torch.float32).contiguous()
        addresses.append(value.data_ptr())
        shapes.append(value.shape)
    matrix = _matrix(leading, param.shape, *shapes)
    return _TENSOR.pack(*addresses, STORAGE[param.dtype], STORAGE[grad.dtype], *matrix, lr, weight_decay), param, grad


@functools.lru_cache(maxsize=4096)
def _matrix(leading: torch.Size, param_shape: torch.Size, *shapes: Any) -> tuple[int, int]:
    if param_shape[: len(leading)] != leading:
        raise ValueError("The weights and the parameters differ in their number of particles.")
    return checked_matrix_shape(param_shape, dict(zip(_STATE, shapes, strict=True)), len(leading))
