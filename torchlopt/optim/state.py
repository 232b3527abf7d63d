"""A transform's state as an optimizer keeps it: flat dicts, one for each parameter and one that is shared.

A transform is handed its parameters as one flat dict. Wherever its state holds a dict with those same
keys, as `tree_map` over the parameters gives, each entry belongs to that parameter. The rest is shared.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchlopt._distributed import local
from torchlopt._tree import FlatDictSpec, Tree, TreeSpec, flatten_quickly, tree_flatten_named
from torchlopt.optim.groups import Member

Entries: TypeAlias = dict[str, Any]


class SplitState(NamedTuple):
    """A state as flat, string-keyed dicts: the shared one, and one for each parameter's key."""

    shared: Entries
    own: dict[str, Entries]


class _Branch(NamedTuple):
    """What one parameter keeps in one place of the state."""

    names: list[str]
    spec: TreeSpec | FlatDictSpec


class StateLayout:
    """Converts between a transform's state and a `SplitState`, for any subset of the parameters."""

    def __init__(self, state: Tree, keys: Collection[str]) -> None:
        self.keys = frozenset(keys)
        self._names, nodes, self._spec = tree_flatten_named(state, is_leaf=self._is_per_parameter)
        self._branches = [
            {key: _branch(name, node[key]) for key in keys} if self._is_per_parameter(node) else None
            for name, node in zip(self._names, nodes, strict=True)
        ]

    def _is_per_parameter(self, node: Any) -> bool:
        return isinstance(node, dict) and node.keys() == self.keys

    def split(self, state: Tree, keys: Collection[str]) -> SplitState:
        """Take apart the state of the parameters `keys`."""
        parts = SplitState({}, {key: {} for key in keys})
        for name, branches, node in zip(self._names, self._branches, self._spec.flatten_up_to(state), strict=True):
            if branches is None:
                parts.shared[name] = node
                continue
            for key, entries in parts.own.items():
                names, spec = branches[key]
                entries.update(zip(names, spec.flatten_up_to(node[key]), strict=True))
        return parts

    def join(self, parts: SplitState) -> Tree:
        """The state that the transform would have if the parameters in `parts` were its only ones."""
        return self._spec.unflatten(
            parts.shared[name]
            if branches is None
            else {
                key: branches[key].spec.unflatten([entries[leaf] for leaf in branches[key].names])
                for key, entries in parts.own.items()
            }
            for name, branches in zip(self._names, self._branches, strict=True)
        )


def difference(found: Mapping[str, Any], expected: Entries) -> str | None:
    """How `found` differs from `expected` in names or shapes, or None if it does not."""
    if found.keys() != expected.keys():
        return f"has the entries {sorted(found)}, where {sorted(expected)} are expected"
    for name, value in expected.items():
        if _form(found[name]) != _form(value):
            return f"has {name!r} as {_form(found[name])}, where {_form(value)} is expected"
    return None


def _form(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return "a plain value" if value is None or isinstance(value, int | float | str) else f"a {type(value).__name__}"


def _branch(prefix: str, subtree: Tree) -> _Branch:
    names, spec = tree_flatten_named(subtree)[0], flatten_quickly(subtree)[1]
    return _Branch(["/".join(filter(None, (prefix, name))) or "value" for name in names], spec)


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
