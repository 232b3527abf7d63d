"""How Helm reads its param groups. The controller applies AdamW's rate and decay, which reach it as `Settings`."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torchlopt._checks import check_positive
from torchlopt._distributed import gathered, is_sharded
from torchlopt._precision import WORKING_DTYPES
from torchlopt._stored.learned import migrate_helm_group_
from torchlopt.learned.group_settings import Bind, Groups, GroupSettings
from torchlopt.learned.helm import momentum
from torchlopt.learned.helm.budget import budget_for
from torchlopt.learned.helm.geometry import NARROW_DTYPES, Kind, geometry_of, geometry_of_state
from torchlopt.learned.helm.records import DEFAULT_SETTINGS, Settings, Signals
from torchlopt.learned.kernels.sparse import SparseStep
from torchlopt.learned.kernels.steps import own_state
from torchlopt.learned.tensorwise import Marks
from torchlopt.optim import adamw_settings
from torchlopt.optim.adamw_settings import LEAST_MULTIPLIER, highest_rate
from torchlopt.optim.groups import Member, check_settings
from torchlopt.optim.plan import BoundStep, Plan
from torchlopt.optim.state import Entries
from torchlopt.optim.step_sizes import StepSizes


class _History(NamedTuple):
    """Of one group."""

    highest_rate: float = 0.0
    steps_taken: int = 0

    @property
    def max_step(self) -> float:
        return self.highest_rate if self.highest_rate < LEAST_MULTIPLIER else 0.0


class HelmSettings(GroupSettings):
    """At AdamW's rates, the step is the smaller of Helm's own and the highest rate, times the share of that in `lr`."""

    format_version: ClassVar[int] = 2
    accepted: ClassVar[tuple[str, ...]] = adamw_settings.NAMES
    restarts: ClassVar[bool] = True

    def __init__(self) -> None:
        self._histories: dict[int, _History] = {}
        self._written: tuple[Any, ...] = ()

    def check(self, group: Mapping[str, Any]) -> None:
        if not ((decay := group.get("weight_decay")) is None or isinstance(decay, Real)):
            raise ValueError(f"weight_decay must be a number, or None for Helm to choose it, got {decay!r}.")
        check_settings({**group, "weight_decay": decay or 0}, accepted=self.accepted)
        adamw_settings.check_adamw_settings(group)
        if group.get("epochs") is not None:
            check_positive("epochs", group["epochs"])

    def note_added(self, groups: Groups) -> None:
        self._histories[len(groups) - 1] = _History(adamw_settings.given_rate(groups[-1]))

    def takes(self, grad: Tensor) -> bool:
        return super().takes(grad) or (grad.is_sparse and grad.dtype in WORKING_DTYPES)

    def bind(self, plan: Plan, grads: list[Tensor], groups: Callable[[], Groups], bind: Bind) -> BoundStep:
        plan.rule_settings = StepSizes(plan.params, plan.step_sizes.rows, len(groups()), Settings._fields)
        if not any(grad.is_sparse for grad in grads):
            return bind(plan, grads)
        kinds = [
            geometry_of_state(each.param, own_state(plan.parts.own[key])).kind for key, each in plan.members.items()
        ]

        def is_by_row(place: int) -> bool:
            return kinds[place] in (Kind.TABLE, Kind.TALL) and not groups()[plan.step_sizes.rows[place]]["weight_decay"]

        return SparseStep(plan, grads, bind, is_by_row)

    def for_step(self, plan: Plan, groups: Groups) -> Sequence[Mapping[str, Any]]:
        around, own = [], []
        for number, group in enumerate(groups):
            before, decay = self._histories.get(number, _History()), group["weight_decay"]
            now = self._histories[number] = _History(highest_rate(group, *before), before.steps_taken + 1)
            around.append(group | {"lr": self.multiplier(number, group), "weight_decay": 0.0})
            own.append(settings_row(now.max_step, decay, group.get("epochs")))
        if plan.rule_settings is not None and self._written != (plan.rule_settings, own):
            plan.rule_settings.update(own)
            self._written = plan.rule_settings, own
        return around

    def multiplier(self, number: int, group: Mapping[str, Any]) -> Any:
        """What the steps that the rule has chosen for this group are multiplied by."""
        max_step = self._histories.get(number, _History()).max_step
        return group["lr"] / max_step if max_step else group["lr"]

    def packings(
        self, tensors: Mapping[str, tuple[Tensor, Marks]], momentum_dtype: torch.dtype | None
    ) -> Mapping[str, Any]:
        found = {key: (geometry_of(param.shape, marks), param.dtype) for key, (param, marks) in tensors.items()}
        budget = budget_for(found.values(), momentum_dtype)
        return {key: budget.packing(*each) for key, each in found.items()}

    def marks_of_saved(self, member: Member, saved: Entries, momentum_dtype: torch.dtype | None) -> Mapping[str, Any]:
        # One optimizer may have been shown the module, and the other only its parameters.
        try:
            geometry = geometry_of_state(member.param, own_state(saved))
        except (ValueError, AttributeError):
            return member.group
        marks, packing = geometry.marks_for(member.param.shape), geometry.packing
        if momentum_dtype is not None:
            packing = packing._replace(momentum_dtype=momentum_dtype if momentum_dtype in NARROW_DTYPES else None)
        return marks._asdict() | {"packing": packing}

    def repacked(self, param: Tensor, saved: Entries, fresh: Entries) -> Entries:
        state, wanted = own_state(saved), own_state(fresh)
        if state.keys() ^ wanted.keys() != {"momentum_scales"} or state["momentum"].numel() != param.numel():
            return saved
        whole = {name: gathered(value) if is_sharded(value) else value for name, value in state.items()}
        others = {name: value for name, value in saved.items() if name != "tensors/momentum_scales"}
        state = momentum.repack(whole, geometry_of_state(param, wanted))
        return others | {f"tensors/{name}": value for name, value in state.items()}

    @torch.no_grad()
    def follow_stored_state(self, groups: Groups, state: Mapping[Tensor, Entries], given_lr: Any) -> set[Tensor]:
        self._histories.clear()
        unstarted: set[Tensor] = set()
        for number, group in enumerate(groups):
            states = {param: own_state(state[param]) for param in group["params"] if state.get(param)}
            migrate_helm_group_(group, states, given_lr)
            rows = {param: own["signals"] for param, own in states.items() if not own["signals"].is_meta}
            read = dict(zip(rows, read_signals(list(rows.values())), strict=True))
            unstarted.update(param for param, signals in read.items() if not signals["age"])
            if (oldest := max(read.values(), key=lambda signals: signals["age"], default=None)) and oldest["age"]:
                self._histories[number] = _History(oldest["max_step"] or 1.0, int(oldest["age"]))
            else:
                self._histories[number] = _History(adamw_settings.given_rate(group))
        return unstarted


def settings_row(max_step: float, weight_decay: float | None, epochs: float | None) -> dict[str, float]:
    """A param group's `Settings`."""
    decay = {"weight_decay": float(weight_decay or 0), "chooses_decay": float(weight_decay is None)}
    return DEFAULT_SETTINGS | decay | {"max_step": max_step, "epochs": max(epochs, 1.0) if epochs else 0.0}


def read_signals(rows: list[Tensor]) -> list[dict[str, float]]:
    """Each tensor's signals by name. It waits for the device, once."""
    table: list[Any] = torch.stack([row.to(rows[0]) for row in rows]).tolist() if rows else []
    return [dict(zip(Signals._fields, row, strict=True)) for row in table]
