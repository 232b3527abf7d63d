"""Stepping a plan with a transform that has no kernel."""

from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

from torchlopt._precision import is_supported, widen
from torchlopt.optim.plan import Plan
from torchlopt.optim.state import Entries, SplitState, difference, moved, state_difference, unaliased
from torchlopt.transform.base import Transform, apply_update_

Verdict: TypeAlias = Callable[[list[Tensor], Tensor | None], Tensor | bool]


class TransformStep:
    """Runs the transform's own `step_`, or else its `update`. `verdict(grads, loss)` can refuse the latter."""

    def __init__(self, transform: Transform, plan: Plan, verdict: Verdict | None = None) -> None:
        self._transform, self._verdict = transform, verdict
        self._members, self._layout, self._parts, self._sizes = plan.members, plan.layout, plan.parts, plan.step_sizes

    def fits(self, grads: list[Tensor]) -> bool:
        return all(map(is_supported, grads))

    def __call__(self, gradients: list[Tensor], loss: Tensor | None) -> None:
        layout, parts = self._layout, self._parts
        extra: dict[str, Any] = {} if loss is None else {"loss": loss}
        params = {key: member.param for key, member in self._members.items()}
        grads, sizes = dict(zip(params, gradients, strict=True)), self._sizes.table.tolist()
        lr, weight_decay = (
            {key: sizes[row][i] for key, row in zip(params, self._sizes.rows, strict=True)} for i in (0, 1)
        )
        before = SplitState(
            moved(parts.shared, gradients[0].device),
            {key: moved(parts.own[key], param.device) for key, param in params.items()},
        )
        state = layout.join(before)
        step_ = self._transform.step_
        stepped = step_(grads, state, params, lr=lr, weight_decay=weight_decay, **extra) if step_ else NotImplemented
        if stepped is not NotImplemented:
            after = layout.split(stepped, params)
        elif self._verdict is not None and not self._verdict(gradients, loss):
            return
        else:
            wide_grads, wide_params = ({key: widen(t.detach()) for key, t in side.items()} for side in (grads, params))
            updates, state = self._transform.update(wide_grads, state, wide_params, **extra)
            after = unaliased(layout.split(state, params), [*params.values(), *grads.values()])
            self._check_result(updates, params, after, before)
            for key, param in params.items():
                apply_update_(param, updates[key], lr[key], weight_decay[key])
        parts.shared.update(after.shared)
        for key, entries in after.own.items():
            parts.own[key].update(entries)

    def _check_result(self, updates: Entries, params: Entries, after: SplitState, before: SplitState) -> None:
        if problem := difference(updates, params):
            raise ValueError(f"The update of {self._transform.name} {problem}. Return one update per parameter.")
        if problem := state_difference(after, before, self._members):
            raise ValueError(f"After the update of {self._transform.name}, {problem}. Give it its final form in init.")
