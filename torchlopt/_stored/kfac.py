"""K-FAC's older state dicts and pickles.

Versions 1 and 2 of the default method sized their steps by bounds of their own, and the first kept no highest rate.
Both are brought up to date. Version 1 of the classic method had generic blocks for recurrent layers, transposed
convolutions, experts and hand-written norms. Its factors cannot be made from those, so such a run stays at version 1.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchlopt.optim.adamw_settings import highest_rate_of_older_run
from torchlopt.optim.state import Entries, SplitState

_CLASSIC, _NORMALIZED = "kfac", "kfac-normalized"
_OF_THE_BOUNDS = ("mean_curvature", "weight_size", "log_gain")


class Attributes:
    """Takes the place of a private class that only old pickles name."""


class GradientWriter:
    """The subclass of `KFAC` that a `Preconditioner` held. It turns into a `KFAC` as it is unpickled."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        from torchlopt.kfac.optimizer import KFAC

        state["_settings"].writes_gradients = True
        self.__class__ = KFAC  # type: ignore[assignment]
        self.__setstate__(state)


def version_to_go_on_in(group: Mapping[str, Any], newest: int) -> int:
    """The format version of a run that resumes from this param group."""
    return 1 if (group.get("rule"), group.get("format_version")) == (_CLASSIC, 1) else newest


def generic_params(model: nn.Module, version: int, knows_type: Callable[[nn.Module], bool]) -> set[Tensor]:
    """The parameters that must keep generic blocks in a run of this format version."""
    if version > 1:
        return set()
    known = {param for module in filter(knows_type, model.modules()) for param in module.parameters(recurse=False)}
    return {param for param in model.parameters() if param not in known}


def lacks_helms_entries(group: Mapping[str, Any], saved: SplitState) -> bool:
    """Whether a state of the default method is of an older version, or was unpickled from one and has not stepped."""
    return _is_older(group) or (group["rule"] == _NORMALIZED and any("velocity" in each for each in saved.own.values()))


def _is_older(group: Mapping[str, Any]) -> bool:
    return group["rule"] == _NORMALIZED and group["format_version"] < 3


def upgraded(saved: SplitState, first_shared: Entries, writes_gradients: bool) -> SplitState:
    """Such a state, less what sized its steps. An optimizer's gets Helm's entries and new inverses later."""
    dropped = (*_OF_THE_BOUNDS, *(("velocity",) if writes_gradients else ("_inverse",)))
    own = {key: {name: each[name] for name in each if not name.endswith(dropped)} for key, each in saved.own.items()}
    for entries in () if writes_gradients else own.values():
        for prefix in [name.removesuffix("ready") for name in entries if name.endswith("ready")]:
            entries |= {f"{prefix}ready": False, f"{prefix}stale": bool(entries.get(f"{prefix}weight"))}
    return SplitState(first_shared | {name: saved.shared[name] for name in saved.shared if name in first_shared}, own)


def momentum_from_velocity_(entries: Entries) -> None:
    """Helm keeps the momentum in units of the gradient's size, of which that of noise is about a quarter."""
    velocity, momentum = entries.pop("velocity", None), entries.get("tensors/momentum")
    if velocity is not None and momentum is not None and velocity.numel() == momentum.numel():
        momentum.copy_((velocity / velocity.abs().mean() / 4).nan_to_num(0, 0, 0).view(momentum.shape))


def upgrade_(
    optimizer: torch.optim.Optimizer, first_shared: Callable[[Tensor], Entries], writes_gradients: bool
) -> None:
    """Bring the default method's groups, and a state that was unpickled, to today's version."""
    shared = optimizer.param_groups[0]["shared_state"]
    if "gradient_norm" in shared:
        first = first_shared(shared["gradient_norm"])
        new = upgraded(SplitState(dict(shared), optimizer.state), first, writes_gradients)  # type: ignore[arg-type]
        shared.clear()
        shared.update(new.shared)
        optimizer.state.update(new.own)  # type: ignore[arg-type]
    for group in filter(_is_older, optimizer.param_groups):
        if group["format_version"] == 1:
            group["highest_lr"] = highest_rate_of_older_run(group, optimizer.defaults["lr"])
        group["format_version"] = 3


def upgrade_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """What `KFAC.__getstate__` gives today. Older pickles hold objects where it has dicts."""
    if "_cache" in state:
        state = {"_length": {"own": None, "trainers": None}} | state
    if "_settings" not in state:
        return state
    state = dict(state)
    method, wrapper = dict(vars(state.pop("_settings"))), state.pop("_wrapper")
    method.pop("normalize", None)
    window = vars(wrapper["window"].sums) | {"count": wrapper["window"].count} if wrapper else {}
    parts = state.pop("_model"), vars(state.pop("_objective")), method, window, wrapper.get("ranks")
    return state | {"parts": parts}
