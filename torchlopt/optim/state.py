"""A transform's state as an optimizer keeps it: flat dicts, one for each parameter and one that is shared.

A transform is handed its parameters as one flat dict. Wherever its state holds a dict with those same
keys, as `tree_map` over the parameters gives, each entry belongs to that parameter. The rest is shared.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchlopt._tree import FlatDictSpec, Tree, TreeSpec, flatten_quickly, tree_flatten_named
from torchlopt.optim.groups import Member

Entries: TypeAlias = dict[str, Any]

# A shared entry that is no part of the transform's state. Only a run in half precision has it.
ROUNDING_COUNT = "rounding_count"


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
    if found.keys() != expected.keys() and found.keys() ^ expected.keys() != {ROUNDING_COUNT}:
        return f"has the entries {sorted(found)}, where {sorted(expected)} are expected"
    for name, value in expected.items():
        if name in found and not _have_one_form(found[name], value):
            return f"has {name!r} as {_form(found[name])}, where {_form(value)} is expected"
    return None


def _have_one_form(first: Any, second: Any) -> bool:
    are_tensors = isinstance(first, Tensor) and isinstance(second, Tensor)
    return first.shape == second.shape if are_tensors else _form(first) == _form(second)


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


def step_count(parts: SplitState) -> Tensor | int:
    """The number of steps taken, for stochastic rounding: the count kept for it, or else the transform's own."""
    if ROUNDING_COUNT in parts.shared:
        return parts.shared[ROUNDING_COUNT]
    for entries in (parts.shared, next(iter(parts.own.values()))):
        for name, value in entries.items():
            if name.rpartition("/")[2] == "count" and isinstance(value, Tensor) and not value.is_floating_point():
                return value
    return 0


def _copy_like(saved: Entries, templates: Entries) -> Entries:
    return {
        name: torch.empty_like(template).copy_(saved[name]) if isinstance(template, Tensor) else saved[name]
        for name, template in templates.items()
    }


def restored(saved: SplitState, fresh: SplitState, members: dict[str, Member]) -> SplitState:
    """A copy of `saved` with the dtypes and devices of `fresh`, whose names and shapes it must have."""
    # Merely looking up `optimizer.state[p]` leaves an empty entry behind.
    saved = SplitState(saved.shared or fresh.shared, {key: own or fresh.own[key] for key, own in saved.own.items()})
    if problem := state_difference(saved, fresh, members):
        raise ValueError(f"This state dict belongs to another model or rule: {problem}.")
    own = {key: _copy_like(entries, fresh.own[key]) for key, entries in saved.own.items()}
    return SplitState(_copy_like(saved.shared, fresh.shared), own)


def clone_tensors_(parts: SplitState) -> None:
    """Give each entry memory of its own. A rule's `init` may return a parameter, a constant or one tensor twice."""
    for entries in (parts.shared, *parts.own.values()):
        for name, value in entries.items():
            if isinstance(value, Tensor):
                entries[name] = value.detach().clone()
