"""Older states and pickles of `Helm` and `LearnedOptimizer`."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor

# Version 1 of Helm's signals kept whether a tensor is tied apart from `output`, where `max_step` is now.
# The user's decay followed it.
_OUTPUT, _MAX_STEP, _PEAK_GRAD_SIZE = 3, 5, 6
# Helm's network had 24 inputs and 7 outputs. Zeros for the later ones change none of its choices.
_FIRST_NETWORK, _NETWORK = (24, 7), (29, 8)
_PADDINGS = {"hidden/w": (0, 0, 0, 5), "skip/w": (0, 1, 0, 5), "output/w": (0, 1), "output/b": (0, 1)}


def with_later_weights(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Helm's weights, or a checkpoint's tensors of their shapes, padded to today's network. Others pass as they are."""
    return _padded(tensors, 1) if _has_network(tensors, _FIRST_NETWORK) else tensors


def without_later_weights(theta: dict[str, Tensor]) -> dict[str, Tensor]:
    """What `with_later_weights` was given, if that made `theta`."""
    first = _padded(theta, -1) if _has_network(theta, _NETWORK) else theta
    return first if all(first[name].count_nonzero() == theta[name].count_nonzero() for name in theta) else theta


def _has_network(tensors: Any, shape: tuple[int, int]) -> bool:
    entries = tensors.items() if isinstance(tensors, Mapping) else ()
    return any(str(name).endswith("skip/w") and getattr(value, "shape", ())[-2:] == shape for name, value in entries)


def _padded(tensors: dict[str, Tensor], sign: int) -> dict[str, Tensor]:
    # An outer optimizer also keeps a count under each weight's name.
    names = [name for name, value in tensors.items() if value.ndim]
    paddings = {name: own for name in names for end, own in _PADDINGS.items() if name.endswith(end)}
    return tensors | {name: F.pad(tensors[name], [sign * each for each in own]) for name, own in paddings.items()}


def migrate_helm_group_(group: dict[str, Any], states: Mapping[Tensor, dict[str, Tensor]], given_lr: Any) -> None:
    """Bring a param group, and its parameters' states, to version 2."""
    from torchlopt.learned.helm.geometry import geometry_of_state
    from torchlopt.optim.adamw_settings import LEAST_MULTIPLIER, highest_rate_of_older_run

    if group["format_version"] != 1:
        return
    rate = highest_rate_of_older_run(group, given_lr)
    for param, own in states.items():
        own["signals"][_OUTPUT] += own["signals"][_MAX_STEP]
        own["signals"][_MAX_STEP] = rate if rate < LEAST_MULTIPLIER else 0.0
        own["signals"][_PEAK_GRAD_SIZE] = 0
        # All rows watched the first columns.
        if geometry_of_state(param, own).bands > 1:
            own["trace"].zero_()
    if "output" not in group:
        # `LearnedOptimizer` took it as a share to remove at each step. That is AdamW's at its usual rate.
        group["weight_decay"] = float(group["weight_decay"]) / 1e-3 or None
    group["format_version"] = 2


def optimizer_attributes(pickled: dict[str, Any]) -> dict[str, Any]:
    """With those that older pickles lack."""
    return {"_roles": {}, "_given_shapes": (), "_follows_saved_weights": False, "_is_fused": True} | pickled


def skipped_steps(pickled_guard: dict[str, Any]) -> int:
    """The first release kept the verdicts that it had not yet read."""
    return pickled_guard["_skipped"] + sum(not verdict for verdict in pickled_guard.get("_unread", ()))
