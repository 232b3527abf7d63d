"""Keeping the state of a model's matrices within AdamW's for the same parameters.

The momentum is narrowed to bfloat16 first. Then the factors' blocks shrink, first
where a matrix is thinnest, and int8 comes last.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import torch

from torchlopt._precision import WORKING_DTYPES
from torchlopt.learned.helm.geometry import BLOCK, NARROW_DTYPES, Geometry, Kind, Packing

MOMENTUM_DTYPES = torch.float32, *NARROW_DTYPES
# A state of up to this size is left whole.
FREE_BYTES = 16e6
_SHARES = [BLOCK, *(2.0**-power for power in range(8))]


class Budget(NamedTuple):
    """One choice for a whole model.

    Attributes:
        momentum_dtype: None for float32, or bfloat16 beside parameters in half precision.
        share: A factor's blocks are at most this share of its matrix's other side wide.
    """

    momentum_dtype: torch.dtype | None = None
    share: float = BLOCK

    def packing(self, geometry: Geometry, param_dtype: torch.dtype) -> Packing:
        dtype = self.momentum_dtype or (torch.bfloat16 if param_dtype.itemsize == 2 else None)
        most = (int(min(max(self.share * other, 1), BLOCK)) for other in (geometry.columns, geometry.rows))
        left, right = (1 << (each.bit_length() - 1) for each in most)
        return Packing(dtype if dtype in NARROW_DTYPES else None, left, right)


def budget_for(tensors: Iterable[tuple[Geometry, torch.dtype]], momentum_dtype: torch.dtype | None) -> Budget:
    """The first that fits, or else the smallest. Asking for float32 keeps the whole state."""
    if momentum_dtype is torch.float32:
        return Budget(momentum_dtype)
    # A vector's state cannot shrink, and a model of little else should not starve its matrices for that.
    counts = Counter(tensors)
    vectors = sum(count * math.prod(each.shape) for (each, _), count in counts.items() if each.kind is Kind.VECTOR)
    if 10 * vectors > sum(count * math.prod(each.shape) for (each, _), count in counts.items()):
        counts = Counter({each: count for each, count in counts.items() if each[0].kind is not Kind.VECTOR})
    adamws = sum(2 * count * math.prod(each.shape) * dtype.itemsize for (each, dtype), count in counts.items())

    def size(budget: Budget) -> int:
        return sum(count * _state_bytes(*each, budget) for each, count in counts.items())

    if size(whole := Budget(momentum_dtype)) <= max(adamws, FREE_BYTES):
        return whole
    choices = [
        Budget(dtype, share) for dtype in ([momentum_dtype] if momentum_dtype else NARROW_DTYPES) for share in _SHARES
    ]
    return next((each for each in choices if size(each) <= adamws), min(choices, key=size))


def _state_bytes(geometry: Geometry, param_dtype: torch.dtype, budget: Budget) -> int:
    if geometry.kind >= Kind.TALL:
        geometry = geometry._replace(packing=budget.packing(geometry, param_dtype))
    shapes, usual = geometry.state_shapes(), WORKING_DTYPES[param_dtype]
    return sum(math.prod(shape) * geometry.dtype_of(name, usual).itemsize for name, shape in shapes.items())
