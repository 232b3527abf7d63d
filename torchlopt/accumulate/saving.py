"""The drop-in's state dict: the inner optimizer's, with the open window beside its entries.

The window's names and shapes are the same at every step, as distributed checkpoints need.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchlopt._distributed import Ranks, is_sharded
from torchlopt.accumulate.inner import FollowsWindows
from torchlopt.accumulate.window import GradientWindow
from torchlopt.optim.base import VersionedOptimizer
from torchlopt.optim.groups import Member, check_group_sizes, check_is_state_dict, check_version, members_of
from torchlopt.optim.resume import Aliases, refill, refill_settings, warn_of_stale_graph
from torchlopt.optim.state import Entries, SplitState, restored

FORMAT_VERSION = 1
_KEY, _PREFIX = "multi_steps", "multi_steps/"
# Stands as "present" beside a sparse gradient, which is saved as a dense one.
_SPARSE = 2


def with_window(inner: torch.optim.Optimizer, window: GradientWindow, ranks: Ranks) -> dict[str, Any]:
    """`inner.state_dict()`, with `window` added."""
    saved, members = inner.state_dict(), members_of(inner.param_groups)
    parts, numbers = _entries(inner, window, members), _saved_numbers(saved, inner)
    state = dict(saved["state"])
    for key, entries in parts.own.items():
        number = numbers[members[key].param]
        state[number] = {**state.get(number, {}), **{_PREFIX + name: value for name, value in entries.items()}}
    header = {"format_version": FORMAT_VERSION, "optimizer": type(inner).__name__, **parts.shared}
    header |= {"rank": ranks.rank, "ranks": ranks.size}
    return {**saved, "state": state, "param_groups": [{**group, _KEY: header} for group in saved["param_groups"]]}


def saved_keys(inner: torch.optim.Optimizer, window: GradientWindow) -> tuple[list[Entries], dict[Tensor, list[str]]]:
    """The groups, and the names of each parameter's state, with the keys that `with_window` adds."""
    members = members_of(inner.param_groups)
    own = _entries(inner, window, members).own
    names = {
        member.param: [*inner.state.get(member.param, ()), *(_PREFIX + name for name in own.get(key, ()))]
        for key, member in members.items()
    }
    return [{**group, _KEY: None} for group in inner.param_groups], names


@torch.inference_mode(False)
@torch.no_grad()
def load(
    inner: torch.optim.Optimizer, window: GradientWindow, ranks: Ranks, aliases: Aliases, saved: dict[str, Any]
) -> None:
    """Undo `with_window`. Everything is checked before anything changes."""
    header, members = _checked_header(saved, inner), members_of(inner.param_groups)
    numbers = _saved_numbers(saved, inner)
    own = {key: _part(saved["state"].get(numbers[member.param], {}), True) for key, member in members.items()}
    fresh = _entries(inner, window, {key: member for key, member in members.items() if own[key]}, everything=True)
    shared = {name: header[name] for name in fresh.shared if name in header}
    parts = restored(SplitState(shared, {key: own[key] for key in fresh.own}), fresh, members)
    _check_owner(header, ranks, members)
    if parts.shared["weight"] and not parts.own:
        raise ValueError("This state dict is damaged: it has an open window, and none of that window's gradients.")
    inner_state = {number: rest for number, entries in saved["state"].items() if (rest := _part(entries, False))}
    groups = [{name: value for name, value in group.items() if name != _KEY} for group in saved["param_groups"]]
    aliases.separate()
    if (
        not _load_in_place(inner, {**saved, "state": inner_state, "param_groups": groups})
        and window.on_device.is_in_graph
    ):
        warn_of_stale_graph()
    gradients = {
        members[key].param: own["gradient"].to_sparse(1) if own["present"] == _SPARSE else own["gradient"]
        for key, own in parts.own.items()
        if own["present"]
    }
    window.load(parts.shared, gradients)
    if isinstance(inner, FollowsWindows):
        inner._load_window(parts)


def _load_in_place(inner: torch.optim.Optimizer, saved: dict[str, Any]) -> bool:
    """Load into the tensors that `inner` has. False if a graph would miss something, and `inner` has not said so."""
    if isinstance(inner, VersionedOptimizer):
        inner.load_state_dict(saved)
        return True
    state, groups = dict(inner.state), [dict(group) for group in inner.param_groups]
    # torch.optim's optimizers keep the tensors that they are given.
    copies = {number: {name: _cloned(value) for name, value in own.items()} for number, own in saved["state"].items()}
    inner.load_state_dict({**saved, "state": copies})
    are_kept = [refill_settings(groups, inner.param_groups, inner.defaults)]
    for param, entries in state.items():
        if (loaded := inner.state.get(param)) is not None and loaded is not entries:
            inner.state[param] = kept = dict(entries)
            are_kept.append(refill(kept, loaded))
        else:
            are_kept.append(not entries)
    return all(are_kept)


def _entries(inner: Any, window: GradientWindow, members: Mapping[str, Member], everything: bool = False) -> SplitState:
    counters, buffers = window.saved_counters(), window.buffers
    followed = inner._saved_window() if isinstance(inner, FollowsWindows) else SplitState({}, {})
    own = {
        key: {
            "gradient": buffers[param] if param in buffers and not everything else buffers.zeros_for(param),
            "present": param in window.present,
            **followed.own.get(key, {}),
        }
        for key, (param, *_) in members.items()
        if everything or param.requires_grad or param in window.present
    }
    for key, (param, *_) in members.items():
        if param in window.sparse and key in own and not everything:
            own[key] |= {"gradient": window.sparse[param].to_dense().to(own[key]["gradient"]), "present": _SPARSE}
    return SplitState(counters | followed.shared, own)


def _saved_numbers(saved: Mapping[str, Any], inner: torch.optim.Optimizer) -> dict[Tensor, Any]:
    groups = zip(inner.param_groups, saved["param_groups"], strict=True)
    return {
        param: number for own, theirs in groups for param, number in zip(own["params"], theirs["params"], strict=True)
    }


def _part(entries: Entries, ours: bool) -> Entries:
    return {name.removeprefix(_PREFIX): value for name, value in entries.items() if name.startswith(_PREFIX) == ours}


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _checked_header(saved: Mapping[str, Any], inner: torch.optim.Optimizer) -> Mapping[str, Any]:
    check_is_state_dict(saved)
    header = saved["param_groups"][0].get(_KEY)
    if not isinstance(header, Mapping):
        raise ValueError(
            "This state dict was not saved by MultiSteps. If it is the inner optimizer's own, load it with "
            "optimizer.inner_opt.load_state_dict."
        )
    check_version(header.get("format_version"), FORMAT_VERSION)
    if header.get("optimizer") != type(inner).__name__:
        raise ValueError(
            f"This state dict was saved around the optimizer {header.get('optimizer')!r}, and this MultiSteps wraps "
            f"{type(inner).__name__!r}. Build the optimizer as it was built for the saved run."
        )
    check_group_sizes(saved["param_groups"], inner.param_groups)
    return header


def _check_owner(header: Mapping[str, Any], ranks: Ranks, members: Mapping[str, Member]) -> None:
    """An open window holds one rank's micro-batches, unless its gradients are sharded."""
    is_sharded_run = all(is_sharded(member.param) for member in members.values())
    if header["mini_step"] and not is_sharded_run and (header["rank"], header["ranks"]) != (ranks.rank, ranks.size):
        raise ValueError(
            f"This state dict holds an open window of rank {header['rank']} of {header['ranks']}, and this is rank "
            f"{ranks.rank} of {ranks.size}. Save when has_updated is true, or give each rank a file of its own."
        )
