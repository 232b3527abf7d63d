"""Writing float32 values to half-precision parameters, so that steps below their spacing add up.

A value between two neighbours goes to the farther from zero with the odds of its distance from the other. The
draw is `(19463 * index + 40521 * count) mod 65536`, of the element's place and the step's number. So it needs no
state, ranks agree, and a resumed run repeats. Over 65536, both strides have continued fractions of terms up
to 3, which spreads the draws evenly over time and over a tensor. The kernels round in the same way.
"""

import torch
from torch import Tensor

INDEX_STRIDE, COUNT_STRIDE = 19463, 40521
_FLOAT16_LEAST_NORMAL = 2.0**-14


def round_stochastically(values: Tensor, dtype: torch.dtype, count: Tensor | int, first: int = 0) -> Tensor:
    """`values` in `dtype`, at step number `count`. They begin at element `first` of their tensor.

    A value that `dtype` holds exactly is kept, and a finite one stays finite. Wider dtypes round to nearest.
    """
    if dtype.itemsize > 2:
        return values.to(dtype)
    index = torch.arange(values.numel(), dtype=torch.int32, device=values.device).view(values.shape)
    return round_with_draws(values, dtype, draws(index.add_(first & 0xFFFF), count))


def draws(index: Tensor, count: Tensor | int) -> Tensor:
    """A number below 65536 for each int32 `index`."""
    offset = count * COUNT_STRIDE & 0xFFFF
    offset = offset.to(index.device, torch.int32) if isinstance(offset, Tensor) else offset
    return (index & 0xFFFF).mul_(INDEX_STRIDE).add_(offset).bitwise_and_(0xFFFF)


def round_with_draws(values: Tensor, dtype: torch.dtype, drawn: Tensor) -> Tensor:
    """`values` in bfloat16 or float16, each rounded by its number from `draws`."""
    values = values.float()
    size = values.abs().clamp_max_(torch.finfo(dtype).max)
    if dtype is torch.bfloat16:
        size.view(torch.int32).add_(drawn).bitwise_and_(-0x10000)
    else:
        # Lifted into the lowest normal binade, denormals lie as far apart as they do in float16.
        lift = (size < _FLOAT16_LEAST_NORMAL).float() * _FLOAT16_LEAST_NORMAL
        size.add_(lift).view(torch.int32).add_(drawn >> 3).bitwise_and_(-0x2000)
        size.sub_(lift)
    return torch.where(values.isfinite(), size.copysign_(values), values).to(dtype)
