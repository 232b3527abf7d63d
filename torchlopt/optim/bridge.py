"""`TransformOptimizer`: any transform as a `torch.optim.Optimizer`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchlopt import _cuda_graph
from torchlopt._checks import check_count
from torchlopt._distributed import check_group, ranks_of
from torchlopt._internals import runs_eagerly
from torchlopt._precision import check_supported, no_autocast, widen
from torchlopt.optim.base import VersionedOptimizer, loss_for_step, only_asks_for_state, run_closure
from torchlopt.optim.groups import Member, members_of, saved_shared_state
from torchlopt.optim.plan import BoundStep, Plan
from torchlopt.optim.state import (
    ROUNDING_COUNT,
    Entries,
    SplitState,
    StateLayout,
    clone_tensors_,
    difference,
    restored,
    step_count,
)
from torchlopt.optim.transform_step import TransformStep
from torchlopt.transform.base import Transform, check_transform
from torchlopt.transform.schedules import as_scalar


class TransformOptimizer(VersionedOptimizer):
    """Run a `Transform` in an ordinary PyTorch loop.

        p <- p + lr * (update - weight_decay * p)

    The transform sees all param groups at once, less the parameters whose `.grad` is None. Those keep
    their values and their state.

    Args:
        params: Parameters, named parameters or param groups, as for any PyTorch optimizer.
        transform: The rule. It brings its own step size and sign, as `torchlopt.adam(1e-3)` does.
        lr: Multiplies the whole change, so that schedulers work on any rule.
        weight_decay: Share of each parameter removed per step at `lr` 1.
        num_steps: The length of the run, for rules that ask for it.
        multi_device: Average a loss that is handed over across the processes of `torch.distributed`, so that all take
            the same step. By default, if there are several.
        process_group: Those processes, if not all.
    """

    # Whether a "count" in the state is known to be the number of steps taken.
    _rule_counts_steps = False

    def __init__(
        self,
        params: ParamsT,
        transform: Transform,
        lr: float | Tensor = 1.0,
        weight_decay: float = 0.0,
        *,
        num_steps: int | None = None,
        multi_device: bool | None = None,
        process_group: Any = None,
    ) -> None:
        check_group(multi_device, process_group)
        self._processes = multi_device, process_group
        check_transform("transform", transform)
        if num_steps is not None:
            check_count("num_steps", num_steps)
        self._transform = transform
        self._num_steps = num_steps
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **self._extra_defaults()}, transform.name)

    def step(self, closure: Callable[[], Any] | None = None, *, loss: Tensor | float | None = None) -> Any:
        """Take one step.

        Args:
            closure: Called once, first, with gradients enabled. Its result is returned.
            loss: The loss, for rules that read it.
        """
        result = run_closure(closure)
        self._step(loss, result)
        return result

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_transform", "_num_steps", "_processes")}
        return {**super().__getstate__(), **own}

    def _extra_defaults(self) -> dict[str, Any]:
        """A subclass's own group settings."""
        return {}

    def _init_keywords(self, members: dict[str, Member]) -> dict[str, Any]:
        return {} if self._num_steps is None else {"num_steps": self._num_steps}

    def _starts_in_new_memory(self) -> bool:
        """Whether `init` takes any dtype and returns only new tensors, so that none need be copied."""
        return False

    def _step_settings(self, plan: Plan) -> Sequence[Mapping[str, Any]]:
        """Each group's `lr`, and the `weight_decay` that is applied around the rule."""
        return self.param_groups

    def _shared_loss(self, loss: Tensor, device: torch.device) -> Tensor | None:
        """The loss that the step is given: the same on every rank."""
        if (ranks := ranks_of(*self._processes)).size > 1:
            ranks.sum_([loss := as_scalar(loss, device) / ranks.size])
        return loss

    def _bound_step(self, plan: Plan, grads: list[Tensor]) -> BoundStep:
        return TransformStep(self._transform, plan)

    def _before_step(self) -> None:
        """It may refuse."""

    def _after_step(self) -> None:
        """The state has been stored."""

    # Under torch.compile the step runs eagerly: tracing this bookkeeping would recompile it for each lr.
    @runs_eagerly
    @torch.no_grad()
    def _step(self, loss: Tensor | float | None, closure_result: Any) -> None:
        loss = loss_for_step(loss, self._observed, closure_result)
        self._before_step()
        plan = self._cache.get("plan")
        if plan is not None and (grads := plan.gradients(self)) is not None:
            self._run(plan, grads, loss)
            self._after_step()
        elif self._plan_and_run(loss):
            self._after_step()
        self._observed.clear()

    def _run(self, plan: Plan, grads: list[Tensor], loss: Tensor | None) -> None:
        if _cuda_graph.is_capturing(plan.device):
            # A graph holds only the addresses of the plan's tables, which must outlive any later plan.
            self._cache.setdefault("captured", set()).add(plan)
        plan.step_sizes.update(self._step_settings(plan))
        with no_autocast(plan.device):
            plan.step(grads, None if loss is None else self._shared_loss(loss, plan.device))

    def _plan_and_run(self, loss: Tensor | None) -> bool:
        """Whether there was a step to take. Nothing is stored until then, so that a refusal leaves no trace."""
        members = members_of(self.param_groups)
        if not (by_key := self._gradients(members)):
            return False
        grads = list(by_key.values())
        _cuda_graph.refuse_capture(
            grads[0].device,
            "it would allocate the optimizer's state or tables",
            "Take one step outside the graph first, with gradients for the same parameters.",
        )
        # State that is born in inference mode could not be overwritten outside it.
        with torch.inference_mode(False), torch.no_grad(), no_autocast(grads[0].device):
            layout, parts = self._complete_state(members)
            self._add_rounding_count(parts, members)
            if is_step := not only_asks_for_state(self, grads):
                if len(grads) != len(layout.keys):
                    self._check_separable(parts.shared, members)
                plan = Plan(self.param_groups, {key: members[key] for key in by_key}, layout, parts)
                plan.step = self._bound_step(plan, grads)
                self._run(plan, grads, loss)
                self._cache["plan"] = plan
        self._store(parts, members)
        self._cache["layout"] = layout
        return is_step

    def _complete_state(self, members: dict[str, Member]) -> tuple[StateLayout, SplitState]:
        """The stored state, with first values for whatever trainable parameter has none. Stores nothing."""
        tracked = self._tracked(members)
        shared = self._shared_state()
        own = {key: self.state.get(member.param) for key, member in tracked.items()}
        layout = self._cache.get("layout")
        # Merely looking up `optimizer.state[p]`, as DeepSpeed does, leaves an empty entry behind.
        if layout is not None and layout.keys == own.keys() and all(own.values()):
            return layout, SplitState(shared, own)  # type: ignore[arg-type]
        layout, fresh = self._initial_state(tracked)
        if shared and difference(shared, fresh.shared):
            raise self._inseparable()
        return layout, SplitState(shared or fresh.shared, {key: own[key] or fresh.own[key] for key in own})

    def _initial_state(self, members: dict[str, Member]) -> tuple[StateLayout, SplitState]:
        for member in members.values():
            check_supported(member.param, f"The {member.label}")
        params = {key: member.param.detach() for key, member in members.items()}
        if not self._starts_in_new_memory():
            params = {key: widen(param) for key, param in params.items()}
        state = self._transform.init(params, **self._init_keywords(members))
        layout = StateLayout(state, params)
        parts = layout.split(state, params)
        del state
        if not self._starts_in_new_memory():
            clone_tensors_(parts)
        return layout, parts

    def _add_rounding_count(self, parts: SplitState, members: dict[str, Member]) -> None:
        """Rounding to half precision needs the step's number. What a user's own rule calls a count may be anything."""
        params = [members[key].param for key in parts.own]
        if ROUNDING_COUNT in parts.shared or all(param.dtype.itemsize > 2 for param in params):
            return
        is_ours = self._transform._takes_chunks or self._rule_counts_steps
        if not (is_ours and isinstance(step_count(parts), Tensor)):
            parts.shared[ROUNDING_COUNT] = torch.zeros((), dtype=torch.int64, device=params[0].device)

    def _check_separable(self, shared: Entries, members: dict[str, Member]) -> None:
        """Parameters can sit out only if the shared state would look the same without them."""
        if "separable" not in self._cache:
            active = (item for item in members.items() if item[1].param.grad is not None)
            _, alone = self._initial_state(dict([min(active, key=lambda item: item[1].param.numel())]))
            if difference(shared, alone.shared):
                raise self._inseparable()
            self._cache["separable"] = True

    def _inseparable(self) -> ValueError:
        return ValueError(
            f"{self._transform.name} keeps its parameters' state in one piece, so none can be added or go without "
            "a gradient. Build its per-parameter state with a tree_map over the parameters."
        )

    def _restore(self, saved: SplitState, members: dict[str, Member]) -> SplitState:
        return restored(saved, self._initial_state(members)[1], members)

    def _checked_copy(self, state_dict: dict[str, Any]) -> SplitState:
        parts = super()._checked_copy(state_dict)
        if parts.own:
            self._add_rounding_count(parts, members_of(self.param_groups))
            if ROUNDING_COUNT in parts.shared:
                parts.shared[ROUNDING_COUNT] += int(saved_shared_state(state_dict).get(ROUNDING_COUNT, 0))
        return parts
