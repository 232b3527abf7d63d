"""A momentum in bfloat16 or int8. It is rounded by the draws of `_rounding.py`, so it is right on average."""

import torch
from torch import Tensor

from torchlopt import _rounding
from torchlopt.learned.helm.geometry import Geometry, by_tile
from torchlopt.learned.tensorwise import State

# Its codes in the kernels.
STORAGE = {torch.float32: 0, torch.bfloat16: 1, torch.int8: 3}
# The largest entry in a row of a tile is stored as this.
MOST_INT8 = 127
# A scale is never less, so that it can be inverted.
LEAST_SCALE = 1e-30


def seed_of(count: Tensor) -> Tensor:
    """What stands for the step's number in the draws.

    A momentum forgets, so its next rounding must not follow from its last, as it would under the plain number.
    """
    mixed = count * 2654435761 & 0xFFFFFFFF
    return (mixed ^ mixed >> 15) * 1540483477 >> 16 & 0xFFFF


def pack(momentum: Tensor, drawn: Tensor, geometry: Geometry) -> State:
    """The entries of the state that hold it."""
    if geometry.packing.momentum_dtype is not torch.int8:
        return {"momentum": _rounding.round_with_draws(momentum, torch.bfloat16, drawn)}
    rows = by_tile(momentum, geometry)
    scales = (rows.abs().amax(-1) / MOST_INT8).clamp_min(LEAST_SCALE)
    units = (rows / scales[..., None]).flatten(-2)[..., : momentum.shape[-1]].add_(drawn, alpha=2.0**-16)
    return {"momentum": units.floor_().clamp_(-MOST_INT8, MOST_INT8).to(torch.int8)[None], "momentum_scales": scales}


def unpack(stored: Tensor, scales: Tensor | None, geometry: Geometry) -> Tensor:
    """`stored` is any number of first columns, in the dtype that is wanted."""
    if scales is None:
        return stored
    rows = by_tile(stored[0], geometry)
    return (rows * scales[..., : rows.shape[-2], None]).flatten(-2)[..., : stored.shape[-1]]


def repack(state: State, geometry: Geometry) -> State:
    """The state of a tensor, with its momentum moved into or out of int8 as `geometry` has it."""
    state = dict(state)
    values = unpack(state["momentum"].float(), state.pop("momentum_scales", None), geometry)
    # A draw of a half rounds to the nearest.
    half = torch.full((), 2**15, dtype=torch.int32, device=values.device)
    return state | (pack(values, half, geometry) if geometry.packing.momentum_dtype else {"momentum": values})
