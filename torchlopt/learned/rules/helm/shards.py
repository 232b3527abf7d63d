"""Which part of each of Helm's tensors a rank steps, when FSDP2 has split their first axes.

A rank keeps the momentum of its own rows, and the left factor's blocks for those rows. The right factor is the same
everywhere. One process is the case of a single shard.
"""

import math
from itertools import pairwise
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from torchlopt._distributed import ALONE, Ranks, is_sharded, ranks_of_rows
from torchlopt._precision import working_dtype
from torchlopt.learned.kernels.interface import Binding, own_entry
from torchlopt.learned.rules.helm import whitening
from torchlopt.learned.rules.helm.shapes import checked_matrix_shape


class Shard(NamedTuple):
    """This rank's part of one tensor. All views keep the particle axes in front.

    Attributes:
        rows, columns: Of the whole matrix. A vector has one row.
        cuts: Where each rank's elements begin, and then their total.
        history: (2, own elements): the momentum and the last direction.
        left, right: (2, side, width): the second moments and their inverse roots. A vector has only `left`, the
            second moments of its own elements.
    """

    rows: int
    columns: int
    cuts: list[int]
    history: Tensor
    left: Tensor
    right: Tensor
    signals: Tensor


def sharded_axis(name: str, state: dict[str, Tensor], shape: torch.Size, axis: int) -> int | None:
    """An entry is a DTensor where one of its axes is the very axis of the parameter that is split."""
    _, rows, columns = state["history"].shape
    if rows == 1:
        return {"history": 2, "factors": 1}.get(name) if shape[axis] == columns > 1 else None
    if name != "history" or shape[axis] == 1:
        return None
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    return {(1, columns): 1, (rows, 1): 2}.get((before, after))


def own_shards(binding: Binding) -> list[Shard]:
    """Check the state, and find this rank's part of it."""
    ranks, block, shards = binding.shards or ALONE, binding.rule._block, []
    for param, state in zip(binding.params, binding.states, strict=True):
        rows, columns = checked_matrix_shape(param, state, block, binding.particle_axes)
        cuts = element_cuts(param.shape[binding.particle_axes :], ranks)
        own = slice(*cuts[ranks.rank : ranks.rank + 2])
        history, factors, signals = (
            own_entry(state, name, param.device, working_dtype(param)) for name in ("history", "factors", "signals")
        )
        history = history.flatten(-2) if is_sharded(state["history"]) else history.flatten(-2)[..., own]
        if rows == 1:
            left = right = factors[..., 0, :] if is_sharded(state["factors"]) else factors[..., 0, own]
        else:
            left, right = whitening.sides(factors, rows, columns, block)
        held = history.shape[-1], left.shape[-1] if rows == 1 else history.shape[-1]
        if held != (own.stop - own.start,) * 2 or (ranks.size > 1 and param.to_local().numel() != held[0]):  # type: ignore[attr-defined]
            refuse_split(param)
        shards.append(Shard(rows, columns, cuts, history, left, right, signals))
    return shards


def unshared_parts(param: Tensor, state: dict[str, Tensor], block: int) -> list[tuple[Tensor, slice]]:
    """The vectors of a state that every rank holds whole, and this rank's stretch of each."""
    ranks = ranks_of_rows([param]) or ALONE
    rows, columns = checked_matrix_shape(param, state, block)
    start, stop = element_cuts(param.shape, ranks)[ranks.rank : ranks.rank + 2]
    names = ("history", "factors") if rows == 1 else ("history",)
    parts = [
        (half.view(-1), slice(start, stop)) for name in names if not is_sharded(state[name]) for half in state[name]
    ]
    if rows > 1:
        left, _ = whitening.sides(state["factors"], rows, columns, block)
        # A block belongs to the rank that has its first row.
        own = slice(*(math.ceil(cut // columns / block) * block * left.shape[-1] for cut in (start, stop)))
        parts += [(half.view(-1), own) for half in left]
    return parts


def holders(cuts: list[int], start: int, stop: int) -> dict[int, slice]:
    """The ranks that have some of the elements from `start` to `stop`, and which they have."""
    overlaps = (slice(max(begin, start), min(end, stop)) for begin, end in pairwise(cuts))
    return {rank: overlap for rank, overlap in enumerate(overlaps) if overlap.start < overlap.stop}


def refuse_split(param: Tensor) -> NoReturn:
    """For a shard of another size than `element_cuts` gives it."""
    raise ValueError(
        f"A parameter of shape {tuple(param.shape)} or its state is not split as fully_shard splits it, into "
        "chunks of one size. Build the optimizer after sharding, and load its state with load_state_dict."
    )


def element_cuts(shape: torch.Size, ranks: Ranks) -> list[int]:
    """Where each rank's elements begin, and then their total."""
    first = shape[0] if shape else 1
    chunk, each = math.ceil(first / ranks.size), math.prod(shape[1:])
    return [min(rank * chunk, first) * each for rank in range(ranks.size + 1)]
