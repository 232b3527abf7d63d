"""States of the benchmarks' own baselines, in the training checkpoints of earlier releases."""

from collections.abc import Container
from typing import Any

from torch import Tensor


def upgrade_muon_state(state: dict[Tensor, Any], under_muon: Container[Tensor]) -> None:
    """The first convolution, and a matrix with one output, were Muon's. AdamW starts its own averages for them."""
    for param, own in state.items():
        if param not in under_muon:
            own.pop("momentum_buffer", None)
