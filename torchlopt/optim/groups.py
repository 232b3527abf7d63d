"""Reading and checking an optimizer's param groups."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchlopt._checks import check_not_negative

FORMAT_VERSION = 1

# torch.optim's optimizers read these from a group. Ignoring one would train with another value in silence.
_FOREIGN_SETTINGS = ("momentum", "betas", "eps", "nesterov", "dampening", "amsgrad", "maximize")


class Member(NamedTuple):
    """A parameter, its group, and its place in that group."""

    param: Tensor
    group: dict[str, Any]
    position: int
    number: int

    @property
    def label(self) -> str:
        """How messages name the parameter."""
        names = self.group.get("param_names")
        return f"parameter {repr(names[self.position]) if names else self.number} of shape {tuple(self.param.shape)}"


def members_of(groups: Sequence[dict[str, Any]]) -> dict[str, Member]:
    """Every parameter, once, under the key by which the transform knows it."""
    members: dict[int, Member] = {}
    for group in groups:
        for position, param in enumerate(group["params"]):
            if id(param) not in members:
                members[id(param)] = Member(param, group, position, len(members))
    return {f"#{member.number}": member for member in members.values()}


def check_settings(group: Mapping[str, Any]) -> None:
    """Refuse a group whose settings are out of range, or would have no effect."""
    for name in ("lr", "weight_decay"):
        value = group.get(name)
        check_not_negative(name, value.item() if isinstance(value, Tensor) and value.numel() == 1 else value)
    for name in _FOREIGN_SETTINGS:
        if name in group:
            raise ValueError(
                f"A param group sets {name!r}, which this optimizer does not read from groups. "
                "Remove it: only lr and weight_decay act on the finished update."
            )


def check_saved_groups(state_dict: Any, groups: Sequence[dict[str, Any]], rule: str) -> None:
    """Refuse a state dict of another format, rule or grouping."""
    saved_groups = state_dict.get("param_groups")
    if not isinstance(saved_groups, list | tuple) or not isinstance(state_dict.get("state"), Mapping):
        raise ValueError(
            "This is not an optimizer's state dict: it lacks 'state' or 'param_groups'. "
            "Pass what optimizer.state_dict() returned."
        )
    for saved in saved_groups:
        version = saved.get("format_version")
        if version is None:
            raise ValueError(
                f"This state dict was not saved by a torchlopt optimizer, so {rule} cannot resume from it. "
                "Load only the model's weights, and let this optimizer start afresh."
            )
        if version != FORMAT_VERSION:
            raise ValueError(
                f"This state dict has format version {version!r}, and this torchlopt reads version {FORMAT_VERSION}. "
                "Upgrade torchlopt."
            )
        if saved.get("rule") != rule:
            raise ValueError(
                f"This state dict was saved by the rule {saved.get('rule')!r}, and this optimizer runs {rule!r}. "
                "Build the optimizer as it was built for the saved run."
            )
        if not isinstance(saved.get("shared_state"), Mapping) or "params" not in saved:
            raise ValueError("This state dict is damaged: a param group lacks 'params' or 'shared_state'.")
    saved_sizes, sizes = ([len(group["params"]) for group in side] for side in (saved_groups, groups))
    if saved_sizes != sizes:
        raise ValueError(
            f"This state dict has param groups of {saved_sizes} parameters, and this optimizer has {sizes}. "
            "Build the model and the groups as they were built for the saved run."
        )
