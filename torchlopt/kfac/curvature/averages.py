"""The moving averages of the blocks' statistics, and their defence against outliers."""

import torch
from torch import Tensor

from torchlopt.kfac.blocks.base import total_trace

# An outlier is shrunk to this many times its average's trace. With the default decay it then adds about half to that
# trace, and a lasting rise is followed at that pace. On a small MLP, 4, 10 and 30 all ended near the clean run's loss.
SHRUNK_RATIO = 10.0
# What comes from probes has heavier tails than the inputs, and ordinary batches reach 30.
PROBED_OUTLIER_RATIO = 100.0
# An average of two batches or fewer is as likely to hold the outlier as the next batch is.
YOUNG_WEIGHT = 3.0


def averaged(name: str, average: Tensor, value: Tensor, weight: float, robust: bool) -> Tensor:
    """The next average, of total `weight`, written over `value`. So the old state stays whole."""
    value = value.to(average).contiguous()
    if robust and weight > 1:
        old, new = total_trace(name, average), total_trace(name, value)
        value.mul_(shrinkage(name, new, old))
        if weight <= YOUNG_WEIGHT:
            average = average * shrinkage(name, old, new)
    return value.lerp_(average, 1 - 1 / weight)


def shrinkage(name: str, trace: Tensor, usual: Tensor) -> Tensor:
    """The factor for a statistic with this `trace`: 1, unless it is an outlier. A `usual` trace of 0 sets no limit."""
    limit = usual * (SHRUNK_RATIO if name == "A" else PROBED_OUTLIER_RATIO)
    return torch.where((trace > limit) & (usual > 0), SHRUNK_RATIO * usual / trace, 1)
