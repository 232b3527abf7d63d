"""Comparing, moving and copying the flat dicts in which an optimizer keeps its state."""

from collections.abc import Iterable

import torch
from torch import Tensor

from torchlopt._ranks import local
from torchlopt.optim.groups import Member
from torchlopt.optim.layout import Entries, SplitState, difference


def state_difference(found: SplitState, expected: SplitState, members: dict[str, Member]) -> str | None:
    for key, entries in found.own.items():
        if problem := difference(entries, expected.own[key]):
            return f"the state of {members[key].label} {problem}"
    problem = difference(found.shared, expected.shared)
    return problem and f"the shared state {problem}"


def moved(entries: Entries, device: torch.device) -> Entries:
    """Follow a model that moved to another device."""
    return {
        name: value.to(device) if isinstance(value, Tensor) and value.device != device else value
        for name, value in entries.items()
    }


def copied(saved: Entries, fresh: Entries) -> Entries:
    return {
        name: torch.empty_like(like).copy_(saved[name]) if isinstance(like, Tensor) else saved[name]
        for name, like in fresh.items()
    }


def restored(saved: SplitState, fresh: SplitState, members: dict[str, Member]) -> SplitState:
    """A copy of `saved` with the dtypes and devices of `fresh`, whose names and shapes it must have."""
    # Merely looking up `optimizer.state[p]` leaves an empty entry behind.
    saved = SplitState(saved.shared or fresh.shared, {key: own or fresh.own[key] for key, own in saved.own.items()})
    if problem := state_difference(saved, fresh, members):
        raise ValueError(f"This state dict belongs to another model or rule: {problem}.")
    return SplitState(
        copied(saved.shared, fresh.shared), {key: copied(own, fresh.own[key]) for key, own in saved.own.items()}
    )


def unaliased(parts: SplitState, live: Iterable[Tensor]) -> SplitState:
    """Copy state that is a view of a parameter or gradient. A rule may keep those, but the loop overwrites them."""
    storages = {local(tensor).untyped_storage()._cdata for tensor in live}
    for entries in (parts.shared, *parts.own.values()):
        for name, value in entries.items():
            if isinstance(value, Tensor) and local(value).untyped_storage()._cdata in storages:
                entries[name] = value.clone()
    return parts
