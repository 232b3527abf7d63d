"""The fused step of the per-element rules, in three passes that never store the network's inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchlopt.learned.kernels import cpu
from torchlopt.learned.kernels.operands import STORAGE, Operand

__all__ = ["Operand", "backend_for"]

# A subclass may have no memory of its own, or a meaning that raw pointers would bypass.
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def backend_for(params: Sequence[Tensor]) -> type[cpu.Passes] | None:
    """The passes that can step all of `params`, or None if the plain path must."""
    if not all(type(param) in _PLAIN_TYPES and param.dtype in STORAGE and param.is_cpu for param in params):
        return None
    return cpu.Passes if cpu.library() else None
