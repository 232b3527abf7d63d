"""`Helm`: the optimizer that needs no learning rate, no schedule and no run length."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from torchlopt import _cuda_graph
from torchlopt._checks import check_count
from torchlopt._precision import WORKING_DTYPES
from torchlopt.learned.io import Source
from torchlopt.learned.io.sources import HELM_WEIGHTS
from torchlopt.learned.kernels.sparse import SparseStep
from torchlopt.learned.kernels.steps import own_state
from torchlopt.learned.layout import marked_groups
from torchlopt.learned.optimizer import LearnedOptimizer
from torchlopt.learned.rule import Rule, Theta, rule_name
from torchlopt.learned.rules.helm2 import Helm2
from torchlopt.learned.rules.helm2.controller import Signals
from torchlopt.learned.rules.helm2.geometry import Kind, checked_geometry
from torchlopt.learned.rules.helm2.schedule import Schedule, finishing_in
from torchlopt.optim.groups import Member, members_of
from torchlopt.optim.plan import BoundStep, Plan
from torchlopt.optim.state import Entries, SplitState

_DECAY = Signals._fields.index("weight_decay")


class Helm(LearnedOptimizer):
    """Train or fine-tune in an ordinary PyTorch loop, with nothing to tune.

        optimizer = Helm(model)

    It finds a step size for each tensor. A step whose gradient or loss is not finite is skipped, with a warning.

    Args:
        params: A module, whose lookup tables, output layer and stacks of experts it then knows. Or parameters,
            named parameters or param groups, which may say `embedding`, `output`, `stack` or `jax_layout`.
        num_steps: The number of optimizer steps in the whole run, if it is known. The steps then fall to 0 by its
            end. A resumed run follows this value if it differs from the one that the saved run was given.
        lr: Multiplies the steps that it finds.
        weight_decay: As AdamW's: a step removes this times the step size of each entry. By default Helm chooses.
        weights: "helm-v2", a weight file of the rule `Helm2`, or a pair `(rule, theta)`.
        fused: Use the fused kernel where it serves. False always runs the plain torch code.
    """

    _chooses_decay = True
    _more_marks = ("output", "stack")
    _past_the_end = "To go on, call finish_in(steps) with the number of steps to come."

    def __init__(
        self,
        params: ParamsT | nn.Module,
        num_steps: int | None = None,
        *,
        lr: float | Tensor = 1.0,
        weight_decay: float | None = None,
        weights: Source | tuple[Rule, Theta] = HELM_WEIGHTS,
        fused: bool = True,
    ) -> None:
        groups = marked_groups(params, self._more_marks) if isinstance(params, nn.Module) else params
        super().__init__(groups, weights, num_steps, lr=lr, weight_decay=weight_decay, fused=fused)
        if not isinstance(self._rule, Helm2):
            raise ValueError(f"These weights are for the rule {rule_name(self._rule)}. Give them to LearnedOptimizer.")
        # What the user has said, or else a trainer. Lightning's proxy would lose an assignment, so it is a dict.
        self._length: dict[str, int | None] = {"own": num_steps, "trainers": None}

    @torch.no_grad()
    def finish_in(self, steps: int) -> None:
        """Plan to end `steps` steps from now. It can be called again, also after the end, to go on."""
        check_count("steps", steps)
        if not (shared := self._shared_state()):
            self._length["own"] = steps
            return
        _cuda_graph.refuse_capture(shared["count"].device, "finish_in would be replayed", "Call it between replays.")
        _replan_(shared, steps)
        for name in ("passed_horizon", "horizon_readers"):
            self._cache.pop(name, None)

    @property
    def stats(self) -> dict[str, dict[str, float]]:
        """Each tensor's last "step_size", "momentum" and "weight_decay", by its name or number.

        The step size includes `lr`. In a matrix it is the root mean square of the change. This waits for the device.
        """
        members = [each for each in members_of(self.param_groups).values() if self.state.get(each.param)]
        rows = [own_state(self.state[each.param])["signals"] for each in members]
        table: list[Any] = torch.stack([row.to(rows[0]) for row in rows]).tolist() if rows else []
        rates = {id(group): float(group["lr"]) for group in self.param_groups}
        return {
            each.name: {
                "step_size": rates[id(each.group)] * own["step"],
                "momentum": own["momentum"],
                "weight_decay": own["decay"],
            }
            for each, own in zip(members, [dict(zip(Signals._fields, row, strict=True)) for row in table], strict=True)
            if own["age"]
        }

    @torch.no_grad()
    def _follow_trainer(self, total: int, done: int) -> None:
        """A trainer will go from step `done` to `total`. A resumed run keeps its plan if that was for `total`."""
        if self._length["own"] is not None or done >= total:
            return
        self._length["trainers"] = total
        if (shared := self._shared_state()) and not (done and shared["model/num_steps"] == total):
            self.finish_in(total - done)
            shared["model/num_steps"].fill_(total)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_length": self._length}

    def _check_group(self, group: dict[str, Any]) -> None:
        if not ((decay := group.get("weight_decay")) is None or isinstance(decay, Real)):
            raise ValueError(f"weight_decay must be a number, or None for Helm to choose it, got {decay!r}.")
        super()._check_group(group | {"weight_decay": decay or 0})

    def _init_keywords(self, members: dict[str, Member]) -> dict[str, Any]:
        return super()._init_keywords(members) | {"num_steps": self._length["own"] or self._length["trainers"]}

    def _takes(self, grad: Tensor) -> bool:
        return super()._takes(grad) or (grad.is_sparse and grad.dtype in WORKING_DTYPES)

    def _step_settings(self) -> Sequence[Mapping[str, Any]]:
        # The rule applies the decay, since it follows the step size.
        return [ChainMap({"weight_decay": 0.0}, group) for group in self.param_groups]

    def _bound_step(self, plan: Plan, grads: list[Tensor]) -> BoundStep:
        self._cache.pop("decays", None)
        if not any(grad.is_sparse for grad in grads):
            return super()._bound_step(plan, grads)
        kinds = [
            checked_geometry(each.param, own_state(plan.parts.own[key])).kind for key, each in plan.members.items()
        ]

        def is_by_row(place: int) -> bool:
            decay = self.param_groups[plan.step_sizes.rows[place]]["weight_decay"]
            return kinds[place] in (Kind.TABLE, Kind.TALL) and not decay

        return SparseStep(plan, grads, super()._bound_step, is_by_row)

    def _run(self, plan: Plan, grads: list[Tensor], loss: Tensor | None) -> None:
        decays = [group["weight_decay"] for group in self.param_groups]
        if decays != self._cache.get("decays"):
            for key, row in zip(plan.members, plan.step_sizes.rows, strict=True):
                own_state(plan.parts.own[key])["signals"][_DECAY].fill_(-1 if decays[row] is None else decays[row])
            self._cache["decays"] = decays
        super()._run(plan, grads, loss)

    def _restore(self, saved: SplitState, members: dict[str, Member]) -> SplitState:
        restored, wanted = super()._restore(saved, members), self._length["own"]
        if wanted is not None and wanted != restored.shared["model/num_steps"]:
            _replan_(restored.shared, wanted - restored.shared["count"])
            restored.shared["model/num_steps"].fill_(wanted)
        return restored


def _replan_(shared: Entries, steps: Tensor | int) -> None:
    """In place, so that a CUDA graph follows."""
    old = Schedule(*(shared[f"model/{name}"] for name in Schedule._fields))
    for entry, value in zip(old, finishing_in(old, shared["count"], steps), strict=True):
        entry.copy_(value)
