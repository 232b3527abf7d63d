"""Which part of each tensor a rank steps, when their first axes are shared out. One process has the only shard.

A stack is shared out by matrices, with all their state. Any other tensor is shared out by rows, and its right factor
is the same everywhere.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchlopt._distributed import ALONE, Ranks, is_sharded, local, row_cuts
from torchlopt._precision import working_dtype
from torchlopt.learned.helm.geometry import Geometry, Kind, geometry_of_state
from torchlopt.learned.kernels.interface import Binding, own_entry
from torchlopt.learned.tensorwise import State

# In every entry but the signals.
MATRIX_AXIS, ROW_AXIS = -3, -2
_BY_ROW = "trace", "momentum", "momentum_scales", "row_squares", "left"


class Shard(NamedTuple):
    """This rank's part of one tensor.

    Attributes:
        geometry: Of the whole.
        cuts: Where each rank's rows begin, counted through all the matrices, and then their total.
        shape: Its own matrices, rows and columns.
    """

    geometry: Geometry
    cuts: list[int]
    shape: tuple[int, int, int]
    state: State
    signals: Tensor

    @property
    def is_shared(self) -> bool:
        """Whether several ranks add up its right factor."""
        return len(self.cuts) > 2 and self.geometry.kind >= Kind.TALL and self.geometry.matrices == 1


def sharded_axis(name: str, state: State, shape: torch.Size, axis: int) -> int | None:
    """An entry is a DTensor where one of its axes is the very axis of the parameter that is split."""
    matrices, rows, _ = state["trace"].shape
    if axis or name == "signals":
        return None
    if matrices > 1:
        return state[name].ndim + MATRIX_AXIS
    return state[name].ndim + ROW_AXIS if name in _BY_ROW and shape[0] == rows > 1 else None


def own_shards(binding: Binding) -> list[Shard]:
    """Check the state, and find this rank's part of it."""
    ranks, leading, shards = binding.shards or ALONE, binding.particle_axes, []
    for param, state in zip(binding.params, binding.states, strict=True):
        geometry = geometry_of_state(param, state, leading)
        cuts = [cut // geometry.columns for cut in _element_cuts(param.shape[leading:], ranks)]
        start, stop = cuts[ranks.rank : ranks.rank + 2]
        dtypes = {name: geometry.dtype_of(name, working_dtype(param)) for name in state}
        own = {name: own_entry(state, name, param.device, dtype) for name, dtype in dtypes.items()}
        if geometry.matrices > 1:
            shape = (stop - start) // geometry.rows, geometry.rows, geometry.columns
            some = slice(start // geometry.rows, stop // geometry.rows)
            own |= {name: own[name][..., some, :, :] for name in _whole_entries(state, geometry)}
        else:
            shape = 1, stop - start, geometry.columns
            own |= {name: own[name][..., start:stop, :] for name in _whole_entries(state, geometry)}
        has_its_rows = binding.exchange is not None or local(param).shape[leading:].numel() == math.prod(shape)
        if own["trace"].shape[-3:-1] != shape[:2] or not has_its_rows:
            raise ValueError(
                f"A parameter of shape {tuple(param.shape)} or its state is not split as fully_shard splits it, into "
                "chunks of one size. Build the optimizer after sharding, and load its state with load_state_dict."
            )
        signals = own.pop("signals")
        shards.append(Shard(geometry, cuts, shape, own, signals))
    return shards


def unshared_parts(param: Tensor, state: State, ranks: Ranks) -> list[tuple[Tensor, slice]]:
    """The entries that every rank holds whole and steps in part, as vectors, and this rank's stretch of each."""
    start, stop = _element_cuts(param.shape, ranks)[ranks.rank : ranks.rank + 2]
    names = _whole_entries(state, geometry_of_state(param, state))
    entries = [part.view(-1) for name in names for part in (state[name] if state[name].ndim > 3 else [state[name]])]
    return [(each, slice(start * len(each) // param.numel(), stop * len(each) // param.numel())) for each in entries]


def _whole_entries(state: State, geometry: Geometry) -> list[str]:
    names = (*_BY_ROW, "right") if geometry.matrices > 1 else _BY_ROW
    return [name for name in names if name in state and not is_sharded(state[name])]


def _element_cuts(shape: torch.Size, ranks: Ranks) -> list[int]:
    """Where each rank's elements begin, and then their total."""
    return [cut * math.prod(shape[1:]) for cut in row_cuts(shape[0] if shape else 1, ranks.size)]
