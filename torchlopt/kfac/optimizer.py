"""`KFAC`: K-FAC as a `torch.optim.Optimizer`."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import ParamsT

from torchlopt._checks import check_not_negative
from torchlopt._distributed import ALONE, Ranks, several_processes
from torchlopt._precision import no_autocast, widen
from torchlopt._random import GlobalDraws, stream
from torchlopt.kfac import settings as defaults
from torchlopt.kfac import step as control
from torchlopt.kfac._trainer import warn_of_dropped_decay
from torchlopt.kfac.adaptive import TWICE_DIFFERENTIABLE
from torchlopt.kfac.blocks import EKFAC
from torchlopt.kfac.capture import _autograd
from torchlopt.kfac.curvature.sums import Sums
from torchlopt.kfac.curvature.window import WindowSums
from torchlopt.kfac.hooks import ModelHooks, Passes, Request
from torchlopt.kfac.losses.criteria import Objective
from torchlopt.kfac.parameters import add_change_, penalised
from torchlopt.kfac.plan import FLAT_PARAMETERS, Plan
from torchlopt.optim.base import VersionedOptimizer, is_scalar, loss_for_step, only_asks_for_state, run_closure
from torchlopt.optim.groups import Member, check_settings, members_of
from torchlopt.optim.state import Entries, SplitState, restored


class KFAC(VersionedOptimizer):
    """Train `model` with K-FAC in an ordinary PyTorch loop: `loss.backward(); optimizer.step()`.

        p = inverse(curvature + damping + weight_decay) @ (gradient + weight_decay * params)
        velocity <- momentum * velocity - lr * p
        params <- params + velocity

    Two hooks on the model measure the curvature during your backward pass, so the loop must call `model(...)`.
    A step whose gradient or curvature is not finite is skipped, with a warning.

    Args:
        model: The module whose output the loss reads.
        lr: By default 0.1. With `use_adaptive_learning_rate` it multiplies the chosen step, and is 1 by default.
        damping: By default in proportion to the loss's scale, and then None in the groups until the first step.
        loss: "cross_entropy", "binary_cross_entropy" or "mse"; or the criterion module that the loop calls; or a list
            of those for a tuple of outputs; or a function of the output that calls `kfac.register_*_loss`.
        momentum: By default 0.8.
        weight_decay: The coefficient of an L2 penalty, which the optimizer adds.
        reduction: How a named loss is reduced: "mean", "sum", or "batchmean" for a sum divided by the batch size.
        params: Parameters or param groups. By default all of the model's.
        class_dim: The axis of the classes, for "cross_entropy".
        output_fn: Picks the loss's input from the model's output. By default that is the output, or its `.logits`.
        grad_scaler: Your GradScaler. Only `fisher_empirical` with a named loss needs it.
        norm_constraint: A cap on `lr**2 * p @ gradient`. "auto" follows `lr` and the loss's scale; None is off.
        multi_device: Average over processes. By default, over those of a DistributedDataParallel around the model.
        **settings: The other arguments of `kfac.Optimizer` that do not concern `loss_fn`, schedules or donation.
            By default there is no burn-in, `robust_curvature` is on, and both periods grow as training goes on.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float | Tensor | None = None,
        damping: float | None = None,
        loss: Any = "cross_entropy",
        momentum: float | None = None,
        weight_decay: float = 0.0,
        reduction: str = "mean",
        *,
        params: ParamsT | None = None,
        class_dim: int = -1,
        output_fn: Callable[[Any], Any] | None = None,
        grad_scaler: Any = None,
        norm_constraint: float | Literal["auto"] | None = "auto",
        multi_device: bool | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"KFAC needs the model itself, to see its layers, and got a {type(model).__name__}. "
                "Write KFAC(model), and pass param groups as params=."
            )
        self._settings, rates = defaults.resolve(lr, damping, momentum, norm_constraint, multi_device, settings)
        self._model = model.module if isinstance(model, DistributedDataParallel) else model
        empirical = self._settings.estimation_mode == "fisher_empirical"
        self._objective = Objective(
            loss, reduction, class_dim, output_fn, grad_scaler, empirical, self._settings.robust_curvature
        )
        if rates["damping"] is None and self._objective.is_one_mean:
            rates["damping"] = defaults.DAMPING
        # What the last step reports, and under MultiSteps the open "window" and the wrapper's "ranks".
        self.stats: dict[str, Any] = {}
        self._wrapper: dict[str, Any] = {}
        super().__init__(
            model.parameters() if params is None else params, rates | {"weight_decay": weight_decay}, "kfac"
        )
        self._hooks = ModelHooks(self._model, self._objective, self._request)
        try:
            self._plan()
        except Exception:
            self.remove_hooks()
            raise
        warn_of_dropped_decay([group["weight_decay"] for group in self.param_groups])

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for a gradient or curvature that was not finite."""
        return self._counters()["skipped_steps"]

    def summary(self) -> str:
        """A table of each parameter's block and its memory."""
        return self._plan().curvature.summary(self._hooks.unseen)

    def remove_hooks(self) -> None:
        """Leave the model as it was. The optimizer can take no further step."""
        self._hooks.take()
        self._hooks.remove()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients. The curvature that came with them is dropped at the next backward pass."""
        super().zero_grad(set_to_none)
        self._hooks.passes.abandoned = True

    def step(self, closure: Callable[[], Any] | None = None, *, loss: Tensor | float | None = None) -> Any:
        """Take one step, and fill `stats`.

        Args:
            closure: Clears the gradients, runs forward and backward, and returns the loss. The adaptive modes need
                one. Adaptive damping calls it a second time now and then; otherwise it is called once.
            loss: Only reported.
        """
        draws = GlobalDraws(next(self._model.parameters()).device) if self._settings.use_adaptive_damping else None
        with TWICE_DIFFERENTIABLE if self._settings._adapts_step else nullcontext():
            earlier = self._hooks.passes if self._hooks.passes.count else None
            result = run_closure(closure)
            if closure is not None and self._settings._adapts and self._hooks.passes is earlier:
                raise ValueError(
                    "K-FAC's adaptive modes need the whole batch in the closure, and these gradients began before it. "
                    "Clear them in the closure, and accumulate inside it or not at all."
                )
            self._step(closure, result, loss, draws)
        return result

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_settings", "_model", "_objective", "_wrapper", "stats")}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_model" in state:
            self._hooks = ModelHooks(self._model, self._objective, self._request)

    def _check_group(self, group: dict[str, Any]) -> None:
        check_settings(group, ("lr", "momentum", "weight_decay"))
        if group["damping"] is not None:
            check_not_negative("damping", group["damping"])

    def _counters(self) -> Entries:
        return self._shared_state() or control.first_counters() | {"loss_scale": 0.0}

    def _plan(self) -> Plan:
        members = self._tracked(members_of(self.param_groups))
        plan = self._cache.get("plan")
        if plan is None or not plan.is_for(members):
            old, plan = plan, Plan(self._model, members, self._settings)
            if old is not None:
                if plan.looks_flattened and old.params and not old.looks_flattened:
                    raise ValueError(FLAT_PARAMETERS)
                # Sums are kept by the position of their block.
                self._forget_run()
            self._cache["plan"] = plan
        return plan

    def _request(self) -> Request | None:
        counters, settings = self._counters(), self._settings
        measures = settings._curvature_due(counters)
        if not (measures or settings._adapts_step) or not (plan := self._plan()).params:
            return None
        earlier = self._wrapper["window"].count if self._wrapper else 0
        rank = torch.distributed.get_rank() if settings.multi_device is not False and several_processes() else 0
        labels, device = (
            (settings.seed, control.updates_so_far(counters), rank),
            next(iter(plan.params.values())).device,
        )
        return Request(
            plan.params,
            plan.curvature.blocks if measures else [],
            settings.estimation_mode,
            settings.robust_curvature,
            lambda number: stream(*labels, earlier + number, device=device),
            settings._adapts_step,
            is_first=not counters["loss_scale"],
        )

    def _ranks(self) -> tuple[Ranks, bool]:
        """The processes to average over, and whether their gradients are averaged already."""
        settings, groups = self._settings, self._hooks.ddp_groups
        if settings.multi_device is not None:
            return settings._ranks(), bool(groups or self._wrapper)
        if self._wrapper:
            return self._wrapper["ranks"](), True
        if groups or not several_processes():
            return Ranks(groups[0]) if groups else ALONE, True
        raise RuntimeError(
            "KFAC runs in one of several processes, and the model is not inside DistributedDataParallel. "
            "Pass multi_device=True to average gradients and curvature over them, or False to train alone."
        )

    # Under torch.compile the step runs eagerly, as it branches on counters and reads values.
    @_autograd.runs_eagerly
    @torch.no_grad()
    def _step(self, closure: Any, result: Any, given_loss: Tensor | float | None, draws: GlobalDraws | None) -> None:
        members, settings = members_of(self.param_groups), self._settings
        grads, plan = self._gradients(members), self._plan()
        state = SplitState(self._counters(), plan.completed(self.state))
        if grads and only_asks_for_state(self, grads.values()) and not self._hooks.has_measured:
            self._store(state, members)
            return
        if not grads and not several_processes():
            return
        self._check_step(closure, result)
        loss = loss_for_step(result if draws else given_loss, self._observed, result)
        ranks, averaged = self._ranks()
        device = next(iter(plan.params.values())).device
        likes = {key: entries["velocity"] for key, entries in state.own.items()}
        with no_autocast(device):
            grads = control.mean_gradients(ALONE if averaged else ranks, {k: widen(g) for k, g in grads.items()}, likes)
            if not grads:
                return
            passes = self._hooks.take()
            total = 1.0 if self._objective.adds_up else passes.sums.weight
            sums = self._sums(passes, plan, ranks, likes) if settings._curvature_due(state.shared) else None
            if sums is not None and not state.shared["loss_scale"] and sums.are_finite():
                state = state._replace(shared=state.shared | {"loss_scale": sums.loss_scale})
            scale = state.shared["loss_scale"] or 1.0
            rates = {key: self._rates(members[key].group, scale) for key in plan.params}
            for key in grads:
                if rates[key].l2_reg:
                    grads[key] = grads[key].add(penalised(plan.params[key]), alpha=rates[key].l2_reg)
            state, changes, stats = control.Step(
                settings=settings,
                curvature=plan.curvature,
                ranks=ranks,
                rates=rates,
                grads=grads,
                sums=sums,
                loss=self._objective_value(loss, ranks, plan, rates),
                norm_constraint=settings.constraint_at(scale, max(own.learning_rate for own in rates.values())),
                linearisations=[(found, weight / total) for found, weight in passes.linearisations],
            ).take(state)
            for key, change in changes.items():
                if rates[key].learning_rate:
                    add_change_(plan.params[key], change, stats["step"])
                else:
                    change.zero_()
        self._store(state, members)
        plan.has_stepped = True
        self._observed.clear()
        for group in self.param_groups:
            if group["damping"] is None and state.shared["loss_scale"]:
                group["damping"] = defaults.DAMPING * scale
        if draws is not None and control.adapts_damping(settings, stats):
            new_loss = self._objective_value(self._evaluated_again(closure, draws, plan), ranks, plan, rates)
            damping = control.adapt_damping(settings, stats, new_loss)
            for group in self.param_groups:
                group["damping"] = damping
        self.stats.update(control.published(stats))
        if sums is not None and not stats["skipped"]:
            plan.warn_of_blind_spots(state.own, grads, self._hooks.unseen)

    def _check_step(self, closure: Any, result: Any) -> None:
        settings = self._settings
        if not self._hooks.remove.alive:
            raise RuntimeError("This KFAC's hooks were removed, so it cannot step. Build a new one.")
        if not settings._adapts:
            return
        if closure is None or (settings.use_adaptive_damping and not is_scalar(result)):
            raise ValueError(
                "K-FAC's adaptive modes need step(closure), where the closure clears the gradients, runs forward and "
                "backward, and returns the loss. If your loop cannot give one, pass lr, momentum and damping."
            )
        if len({(float(group["lr"]), group["momentum"], group["damping"]) for group in self.param_groups}) > 1:
            raise ValueError("K-FAC's adaptive modes need one lr, momentum and damping. Give all groups the same.")
        if settings._adapts_step and not self._hooks.passes.linearisations:
            raise self._saw_nothing()

    def _saw_nothing(self) -> RuntimeError:
        if self._plan().looks_flattened:
            return RuntimeError(FLAT_PARAMETERS)
        return RuntimeError(
            "The parameters have gradients, but K-FAC saw no backward pass through the model's output. Call the module "
            "that you gave to KFAC as model(x), not model.forward(x) or its parts; compute the loss from its output "
            "or with the criterion that you gave; and build KFAC before a compiled model's first call."
        )

    def _sums(self, passes: Passes, plan: Plan, ranks: Ranks, likes: Mapping[str, Tensor]) -> Sums:
        """The curvature of the loss whose gradient this step takes."""
        window = self._wrapper.get("window")
        sums = self._as_one_batch(passes) if window is None else window.sums
        sums.join_ranks(ranks, plan.curvature.blocks, likes)
        if window is not None:
            sums.scale(window.factor)
        if not sums.weight and not self._hooks.has_measured:
            raise self._saw_nothing()
        return sums

    def _as_one_batch(self, passes: Passes, weight: float = 1.0) -> Sums:
        passes.sums.scale(passes.count if self._objective.adds_up else 1)
        passes.sums.weight = weight * bool(passes.count)
        return passes.sums

    def _rates(self, group: Mapping[str, Any], loss_scale: float) -> control.Rates:
        damping = defaults.DAMPING * loss_scale if group["damping"] is None else float(group["damping"])
        return control.Rates(
            float(group["lr"]), float(group["momentum"]), self._settings._clamped(damping), float(group["weight_decay"])
        )

    def _objective_value(self, loss: Any, ranks: Ranks, plan: Plan, rates: Mapping[str, control.Rates]) -> float:
        """The loss with its penalty: this rank's, unless it steers the damping."""
        if loss is None:
            return math.nan
        ranks = ranks if self._settings.use_adaptive_damping else ALONE
        decayed = {key: penalised(param) for key, param in plan.params.items() if rates[key].l2_reg}
        penalty = sum(rates[key].l2_reg / 2 * param.norm().square() for key, param in decayed.items())
        return ranks.mean([float(loss)], next(iter(plan.params.values())).device)[0] + float(penalty)

    def _evaluated_again(self, closure: Any, draws: GlobalDraws, plan: Plan) -> Any:
        """The closure's loss with the random draws that it had. Gradients and buffers are left as they were."""
        grads = [(param, param.grad) for param in plan.params.values()]
        buffers = [(buffer, buffer.clone()) for buffer in self._model.buffers()]
        try:
            for param, _ in grads:
                param.grad = None
            with self._hooks.paused(), draws.repeated():
                return run_closure(closure)
        finally:
            for param, grad in grads:
                param.grad = grad
            for buffer, value in buffers:
                buffer.copy_(value)

    def _restore(self, saved: SplitState, members: dict[str, Member]) -> SplitState:
        plan = Plan(self._model, members, self._settings)
        fresh = SplitState(control.first_counters() | {"loss_scale": 0.0}, plan.curvature.init(plan.params))
        return restored(saved, fresh, members)

    def _forget_run(self) -> None:
        super()._forget_run()
        self._hooks.take()
        self._hooks.unseen.clear()
        if self._wrapper:
            self._wrapper["window"] = WindowSums()

    # The rest is `accumulate.inner.FollowsWindows`, which MultiSteps calls.

    def _start_windows(self, ranks: Callable[[], Ranks]) -> None:
        if self._settings._adapts:
            problem = "K-FAC's adaptive modes need the whole batch in one closure"
        elif any(isinstance(block, EKFAC) for block in self._plan().curvature.blocks):
            problem = "EKFAC keeps activations until its step, and a window could not be saved with those"
        else:
            self._wrapper.update(window=WindowSums(), ranks=ranks)
            return
        raise ValueError(f"{problem}. Drop MultiSteps, and call backward() for each micro-batch before one step.")

    def _end_micro_batch(self, weight: float) -> None:
        passes, window = self._hooks.take(), self._wrapper["window"]
        if weight:
            window.count += passes.count
            window.sums.absorb(self._as_one_batch(passes, weight))

    def _close_window(self, factor: float) -> None:
        self._wrapper["window"].factor = factor

    def _clear_window(self) -> None:
        self._wrapper["window"] = WindowSums()

    def _saved_window(self) -> SplitState:
        plan = self._plan()
        return self._wrapper["window"].saved(plan.curvature, plan.params)

    def _load_window(self, saved: SplitState) -> None:
        self._wrapper["window"] = WindowSums.loaded(self._plan().curvature, saved)
