"""The part of the default method's state that is Helm's, under the names that Helm gives it."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchlopt._precision import widen
from torchlopt._stored.kfac import momentum_from_velocity_
from torchlopt.learned.helm.geometry import geometry_of_state
from torchlopt.learned.helm.rule import Helm2
from torchlopt.learned.io import load
from torchlopt.learned.io.sources import DEFAULT_WEIGHTS
from torchlopt.learned.kernels.steps import own_state
from torchlopt.learned.layout import marked_groups
from torchlopt.learned.rule import Theta
from torchlopt.learned.tensorwise import Marks
from torchlopt.optim.groups import Member
from torchlopt.optim.state import Entries

_PREFIX = "tensors/"


@functools.cache
def helms_weights() -> tuple[Helm2, Theta]:
    """Those that `Helm` has by default."""
    with torch.inference_mode(False), torch.device("cpu"):
        return load(DEFAULT_WEIGHTS)  # type: ignore[return-value]


def marks_of(model: nn.Module, members: Mapping[str, Member]) -> dict[str, Marks]:
    """What the model shows of each parameter, and what its group says."""
    shown = {param: group for group in marked_groups(model, with_roles=True) for _, param in group["params"]}
    marks = {}
    for key, member in members.items():
        own: Any = shown.get(member.param, {}) | member.group
        jax_layout, embedding, output, stack = (own.get(name, False) for name in Marks._fields[:4])
        marks[key] = Marks(jax_layout or embedding, embedding, output, stack, own.get("pretrained"))
    return marks


def first_entries(param: Tensor, marks: Marks) -> Entries:
    """Until "has_stepped", they may be of weights that a checkpoint has yet to replace."""
    rule, theta = helms_weights()
    state = rule._init_tensor(theta, widen(param.detach()), marks)
    return {_PREFIX + name: value for name, value in state.items()} | {"has_stepped": False}


def completed(entries: Entries, param: Tensor, marks: Marks) -> Entries:
    """With first values for Helm's entries, unless it has ones that fit `param`."""
    try:
        geometry_of_state(param, own_state(entries))
    except ValueError:
        entries = {name: entries[name] for name in entries if not name.startswith(_PREFIX)} | first_entries(
            param, marks
        )
        momentum_from_velocity_(entries)
    return entries
