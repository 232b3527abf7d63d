"""`NormalizedMethod`: binding the drop-in to a `NormalizedStep`, and running that."""

import math
import warnings

import torch
from torch import Tensor

from torchlopt import _cuda_graph
from torchlopt._distributed import several_processes
from torchlopt._precision import no_autocast, widen
from torchlopt._tree import tree_map
from torchlopt.kfac import step as control
from torchlopt.kfac.blocks.base import Tensors
from torchlopt.kfac.curvature.sums import Sums
from torchlopt.kfac.hooked import HookedOptimizer
from torchlopt.kfac.normalized.step import NormalizedStep
from torchlopt.kfac.plan import Plan
from torchlopt.optim.base import only_asks_for_state
from torchlopt.optim.groups import Member
from torchlopt.optim.state import SplitState
from torchlopt.optim.step_sizes import check_capturable

_NOT_COMPUTED = control.published(
    dict.fromkeys(("rho", "new_loss", "quad_model_change", "scaled_grad_norm_sq"), math.nan)
)
_REPLAYS_DO_NOT_MEASURE = (
    "A replay of this graph preconditions, and does not measure the curvature. Run about every tenth step eagerly: "
    "from now on, each of those measures it."
)


class NormalizedMethod(HookedOptimizer):
    """The step is bound again when the plan, a parameter's place or the state's tensors have changed."""

    def _normalized_step(self, members: dict[str, Member], grads: Tensors, plan: Plan, loss: Tensor | None) -> None:
        if not plan.params or (not grads and not several_processes()):
            return
        device, measures = next(iter(plan.params.values())).device, self._measures()
        if (step := plan.step) is None or not step.fits(self.state):
            _cuda_graph.refuse_capture(
                device, "it would allocate K-FAC's state", "Take a step outside the graph first."
            )
            asks_for_state = grads and only_asks_for_state(self, grads.values()) and not self._hooks.has_measured
            step = self._bound(members, plan)
            if asks_for_state:
                self._store(step.state, members)
                return
        if _cuda_graph.is_capturing(device):
            self._note_capture(plan, device)
        self._check_step(None, None)
        ranks, averaged = self._ranks()
        with no_autocast(device):
            likes = {key: own["velocity"] for key, own in step.state.own.items()} if ranks.size > 1 else {}
            if not averaged and not (grads := control.mean_gradients(ranks, tree_map(widen, grads), likes)):
                return
            passes, number = self._hooks.take(), step.state.shared["step"]
            sums = self._sums(passes, plan, ranks, likes) if measures else None
            verdict = self._apply(step, grads, sums)
        if plan.step is not step:
            self._store(step.state, members)
            plan.step, plan.has_stepped = step, True
        self._observed.clear()
        group = self.param_groups[0]
        self.stats.update(_NOT_COMPUTED if "rho" not in self.stats else {}, step=number, burnin=False)
        self.stats["skipped"] = ~verdict if isinstance(verdict, Tensor) else not verdict
        rates = {"learning_rate": group["lr"], "momentum": group["momentum"], "damping": group["damping"]}
        self.stats.update(control.published(rates | {"loss": math.nan if loss is None else loss}))
        if sums is not None and verdict is not False:
            plan.warn_of_blind_spots(step.state.own, grads, self._hooks.unseen)

    def _apply(self, step: NormalizedStep, grads: Tensors, sums: Sums | None) -> Tensor | bool:
        verdict = step.precondition_(grads, sums, self.param_groups, is_in_nats=self._objective.is_in_nats)
        if verdict is not False:
            step.write_(self.param_groups, None if verdict is True else verdict)
        return verdict

    def _bound(self, members: dict[str, Member], plan: Plan) -> NormalizedStep:
        """A step that holds a copy of the state, so that a refusal leaves no trace."""
        numbers = {id(group): number for number, group in enumerate(self.param_groups)}
        group_of = {key: numbers[id(members[key].group)] for key in plan.params}
        with torch.inference_mode(False), torch.no_grad():
            own = {key: dict(entries) for key, entries in plan.completed(self.state).items()}
            state = SplitState(dict(self._shared_state()), own)
            return NormalizedStep(plan.curvature, plan.params, group_of, state, self._settings)

    def _note_capture(self, plan: Plan, device: torch.device) -> None:
        check_capturable(self.param_groups, device)
        if not self._counters()["loss_scale"]:
            _cuda_graph.refuse_capture(device, "K-FAC has no curvature yet", "Take a step outside the graph first.")
        if "captured" not in self._cache:
            warnings.warn(_REPLAYS_DO_NOT_MEASURE, stacklevel=2)
        # A graph holds only the addresses of the step's buffers.
        self._cache.setdefault("captured", set()).add(plan.step)
