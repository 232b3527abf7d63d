"""How a learned rule's drop-in reads its param groups."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from torchlopt._precision import is_supported
from torchlopt.optim.adamw_settings import LEAST_MULTIPLIER
from torchlopt.optim.groups import Member, check_settings
from torchlopt.optim.plan import BoundStep, Plan
from torchlopt.optim.state import Entries

Groups = list[dict[str, Any]]
Bind = Callable[[Plan, list[Tensor]], BoundStep]
# A larger share of the weights to remove at each step was most likely meant for AdamW.
_MOST_USUAL_DECAY = 0.001


class GroupSettings:
    """`lr` multiplies the rule's step, and `weight_decay` is a share removed around it. Helm has a subclass.

    Attributes:
        accepted: Settings of `torch.optim` that groups may have beside those two.
        restarts: State that was made before a tensor's first step is made again at that step.
    """

    format_version: ClassVar[int] = 1
    accepted: ClassVar[tuple[str, ...]] = ()
    restarts: ClassVar[bool] = False

    def check(self, group: Mapping[str, Any]) -> None:
        """Refuse a group that is out of range."""
        check_settings(group)

    def note_added(self, groups: Groups) -> None:
        """The last of `groups` is new."""

    def takes(self, grad: Tensor) -> bool:
        """Whether it can step on this gradient."""
        return is_supported(grad)

    def bind(self, plan: Plan, grads: list[Tensor], groups: Callable[[], Groups], bind: Bind) -> BoundStep:
        """The plan's step, which `bind` gives for dense gradients."""
        return bind(plan, grads)

    def for_step(self, plan: Plan, groups: Groups) -> Sequence[Mapping[str, Any]]:
        """Each group's `lr`, and the `weight_decay` that is applied around the rule."""
        return groups

    def packings(self, tensors: Mapping[str, tuple[Tensor, Any]], momentum_dtype: Any) -> Mapping[str, Any]:
        """For all trained parameters and their `Marks`, how the state of each is to save memory."""
        return {}

    def marks_of_saved(self, member: Member, saved: Entries, momentum_dtype: Any) -> Mapping[str, Any]:
        """The marks that a parameter's `saved` state must fit."""
        return member.group

    def repacked(self, param: Tensor, saved: Entries, fresh: Entries) -> Entries:
        """`saved`, packed as `fresh` is."""
        return saved

    def follow_stored_state(self, groups: Groups, state: Mapping[Tensor, Entries], given_lr: Any) -> set[Tensor]:
        """Take up a loaded state, in today's format. Gives the parameters that have some and have yet to step."""
        return set()


def warn_of_adamws_settings(rule: str, groups: Groups) -> None:
    """For a rule that sizes its own steps, and cannot take those settings as `Helm` does."""
    groups = [group for group in groups if not any(getattr(value, "is_meta", False) for value in group.values())]
    if any(0 < group["lr"] < LEAST_MULTIPLIER for group in groups):
        warnings.warn(
            f"{rule} chooses its own step size, and lr only multiplies it, so an lr below {LEAST_MULTIPLIER} "
            "hardly trains. Leave lr out, or use the default weights, which take AdamW's settings.",
            stacklevel=3,
        )
    if any(group["lr"] * group["weight_decay"] > _MOST_USUAL_DECAY for group in groups):
        warnings.warn(
            f"{rule} decays the weights itself, and weight_decay is a further share removed at every step, not scaled "
            "by a learning rate as AdamW's is. Leave weight_decay out, or use the default weights.",
            stacklevel=3,
        )
