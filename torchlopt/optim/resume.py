"""Loading into the tensors that an optimizer has, so that a captured CUDA graph goes on from the loaded state."""

import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchlopt._distributed import local
from torchlopt.optim.overwrite import can_hold, overwrite_
from torchlopt.optim.state import Entries


class Aliases:
    """The tensors that `state_dict` has handed out. They follow the steps, and a load leaves them as they were."""

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def hand_out(self, saved: dict[str, Any]) -> dict[str, Any]:
        """`saved` with dicts of its own, and an alias in place of each tensor."""
        # By id, so that what the groups share is saved once.
        made: dict[int, Any] = {}

        def alias(value: Any) -> Any:
            if isinstance(value, Tensor) and id(value) not in made:
                made[id(value)] = handed_out = value.detach()
                self._alive[id(handed_out)] = handed_out
            elif type(value) is dict and id(value) not in made:
                made[id(value)] = {name: alias(each) for name, each in value.items()}
            return made.get(id(value), value)

        return {**saved, "state": alias(saved["state"]), "param_groups": list(map(alias, saved["param_groups"]))}

    @torch.no_grad()
    def separate(self) -> None:
        """Give those that someone still holds their own memory."""
        for alias in list(self._alive.values()):
            own = local(alias)
            own.data = own.clone()
        self._alive.clear()

    def __reduce__(self) -> Any:
        return Aliases, ()


@torch.no_grad()
def refill(live: Entries, loaded: Mapping[str, Any]) -> bool:
    """Make `live` equal to `loaded`. Whether it kept all its tensors."""
    kept = {name for name, new in loaded.items() if can_hold(old := live.get(name), new) and _is_writable(old, new)}
    overwrite_((live[name], loaded[name]) for name in kept)
    is_whole = all(name in kept for name, value in live.items() if isinstance(value, Tensor))
    entries = {name: live[name] if name in kept else value for name, value in loaded.items()}
    live.clear()
    live.update(entries)
    return is_whole


@torch.no_grad()
def refill_settings(before: list[dict[str, Any]], groups: list[dict[str, Any]], names: Iterable[str]) -> bool:
    """Give `groups` the tensors that were their settings `before`, refilled. Whether a graph sees every change."""
    is_seen = True
    filled: dict[int, float] = {}
    for name in names:
        for earlier, group in zip(before, groups, strict=True):
            old, new = earlier.get(name), group.get(name)
            if not isinstance(old, Tensor) or old.numel() != 1 or new is None:
                is_seen &= not isinstance(old, int | float) or isinstance(new, Tensor) or old == new
            elif not old.is_meta:
                # Groups share the tensor that was their default.
                if filled.setdefault(id(old), float(new)) != float(new):
                    old, is_seen = torch.empty_like(old), False
                group[name] = old.fill_(float(new))
    return is_seen


def warn_of_stale_graph() -> None:
    """For a load that could not keep all that a graph holds."""
    warnings.warn(
        "The loaded state does not fit the CUDA graph that holds this optimizer's step: a tensor had to be replaced, "
        "or a setting that is a Python number has changed. Capture the graph again.",
        RuntimeWarning,
        stacklevel=3,
    )


def _is_writable(old: Any, new: Tensor) -> bool:
    return old.device == new.device and not old.is_inference() and (old.is_contiguous() or 0 not in old.stride())
