"""`KFAC`: K-FAC as a `torch.optim.Optimizer`."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import ParamsT

from torchlopt import _cuda_graph, _internals
from torchlopt._checks import check_count, check_not_negative, check_positive
from torchlopt._distributed import Ranks, several_processes
from torchlopt._precision import no_autocast
from torchlopt._random import GlobalDraws
from torchlopt._stored import kfac as stored
from torchlopt.kfac import methods
from torchlopt.kfac.blocks import EKFAC
from torchlopt.kfac.collector import Collector
from torchlopt.kfac.curvature.linearisation import TWICE_DIFFERENTIABLE
from torchlopt.kfac.curvature.model import ModelCurvature
from torchlopt.kfac.curvature.sums import Sums
from torchlopt.kfac.fitted.matrix import FittedCurvature
from torchlopt.kfac.hooks import ModelHooks
from torchlopt.kfac.losses.criteria import Objective
from torchlopt.kfac.methods.base import BoundStep, StepInputs, as_tensors, counters_of, mean_gradients
from torchlopt.learned.helm.length import PlansRun
from torchlopt.optim.base import is_scalar, loss_for_step, only_asks_for_state, run_closure
from torchlopt.optim.groups import Member, check_is_state_dict, members_of
from torchlopt.optim.state import SplitState, restored
from torchlopt.optim.step_sizes import check_capturable

_REPLAYS_DO_NOT_MEASURE = (
    "A replay of this graph preconditions, and does not measure the curvature. Run about every tenth step eagerly: "
    "from now on, each of those measures it."
)

_CLASSIC_HAS_NO_PLAN = "K-FAC's classic method plans no run, so it takes no num_steps or epochs. Give it a scheduler."


class KFAC(PlansRun):
    """Train `model` with K-FAC in an ordinary PyTorch loop: `loss.backward(); optimizer.step()`.

        optimizer = KFAC(model, num_steps=2000)

    K-FAC (Martens and Grosse, 2015) takes each layer's curvature to be the Kronecker product of two factors. In a
    layer `y = W @ a + b`, let `d` be the gradient at `y` of the loss on labels drawn from the model's own predictions,
    with each term weighted by the root of its coefficient. Both factors are moving averages, kept as diagonal blocks
    of at most 128, each of which is scaled to a mean eigenvalue of 1 before it is damped:

        A = mean of a @ a.T over the rows,   G = sum of d @ d.T,   mean(X) = trace(X) / len(X)
        A_inv = inverse(A / mean(A) + shift),   shift = damping * (1 + 1000 / (100 + steps_taken))
        G_inv = inverse(G / mean(G) + shift + 3 * block_width / (samples + 1))

    The default method, "normalized", takes its direction from them, and all else from `Helm`: the size of each step,
    the momentum, the decay and the schedule. For a matrix `W`, with `m` Helm's momentum and its lookahead:

        p  = G_inv @ m @ A_inv
        W <- W - lr / 0.1 * step * (clamp(p / rms(p), -5, 5) + decay * W)       (in each tile of 128 x 128)

    `samples` counts the loss's terms in G's average. Vectors, embedding tables and matrices whose layers K-FAC does not
    know step as under Helm. The manual's page on K-FAC has the special cases.

    With `method="classic"` the step is kfac-jax's, with whole factors:

        p = inverse(curvature + damping + weight_decay) @ (gradient + weight_decay * params)
        velocity <- momentum * velocity - lr * p
        params <- params + velocity

    Two hooks on the model measure the curvature during your backward pass, so the loop must call `model(...)`.
    A step whose gradient or curvature is not finite is skipped, with a warning.

    Args:
        model: The module whose output the loss reads.
        lr: By default 0.1, at which the default method takes the steps that it finds. There, a rate that has never
            reached 0.02 is taken as AdamW's, and is the most that a step's root mean square may be. With
            `use_adaptive_learning_rate` it multiplies the chosen step, and is 1 by default.
        damping: A share of each block's mean eigenvalue, by default 0.01. The classic method adds it to the curvature.
        loss: "cross_entropy", "nll", "kl_div", "contrastive", "binary_cross_entropy", "bce_on_probabilities", "mse",
            "huber", "smooth_l1", "l1", or "empirical" for any other; or the criterion module that the loop calls; or a
            list of those for a tuple of outputs; or a function of the output that calls `kfac.register_*_loss`.
        momentum: By default 0.9, around which the default method chooses its own. In the classic method, 0.8.
        weight_decay: As `Helm`'s, and by default chosen. In the classic method an L2 penalty, by default 0.
        reduction: How a named loss is reduced: "mean", "sum", or "batchmean" for a sum divided by the batch size.
        num_steps, epochs: The optimizer steps in the whole run, and how often they pass over the data, as for `Helm`.
            With `num_steps` the default method needs no scheduler.
        params: Parameters or param groups. By default all of the model's.
        class_dim: The axis of the classes, for "cross_entropy".
        output_fn: Picks the loss's input from the model's output. By default that is the output, or its `.logits`.
        grad_scaler: Your GradScaler. Only `fisher_empirical` with a named loss needs it.
        norm_constraint: A cap on `lr**2 * p @ gradient`. "auto" follows `lr` and the loss's scale; None is off.
        multi_device: Average over processes. By default, over those of a DistributedDataParallel around the model.
        method: "normalized" or "classic". By default the first, or the one that a loaded state was saved by.
        decoupled_weight_decay: With True each step removes the share `lr * weight_decay`. False adds an L2 penalty.
        **settings: The other arguments of `kfac.Optimizer` that do not concern `loss_fn`, schedules or donation.
            By default there is no burn-in, `robust_curvature` is on, and both periods grow as training goes on.
            The default method also takes AdamW's: `betas` sets the momentum, and the others have no effect.
    """

    @_internals.takes_lightnings_parameters
    def __init__(
        self,
        model: nn.Module | None = None,
        lr: float | Tensor | None = None,
        damping: float | None = None,
        loss: Any = "cross_entropy",
        momentum: float | None = None,
        weight_decay: float | None = None,
        reduction: str = "mean",
        *,
        num_steps: int | None = None,
        epochs: float | None = None,
        params: ParamsT | None = None,
        class_dim: int = -1,
        output_fn: Callable[[Any], Any] | None = None,
        grad_scaler: Any = None,
        norm_constraint: float | Literal["auto"] | None = "auto",
        multi_device: bool | None = None,
        method: Literal["normalized", "classic"] | None = None,
        decoupled_weight_decay: bool | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"KFAC needs the model itself, to see its layers, and got a {type(model).__name__}. "
                "Write KFAC(model), and pass param groups as params=."
            )
        if num_steps is not None:
            check_count("num_steps", num_steps)
        if epochs is not None:
            check_positive("epochs", epochs)
        if method == "classic" and (num_steps or epochs):
            raise ValueError(_CLASSIC_HAS_NO_PLAN)
        given: Any = list(model.parameters()) if params is None else params if torch.is_tensor(params) else list(params)
        if loss == "empirical" or (isinstance(loss, list | tuple) and "empirical" in loss):
            settings.setdefault("estimation_mode", "fisher_empirical")
        settings |= {"norm_constraint": norm_constraint, "multi_device": multi_device}
        settings["decoupled_weight_decay"] = decoupled_weight_decay
        self._method, rates = methods.from_arguments(method, lr, damping, momentum, settings)
        model = model.module if isinstance(model, DistributedDataParallel) else model
        empirical, finds_masks = self._method.estimation_mode == "fisher_empirical", self._method.robust_curvature
        objective = Objective(loss, reduction, class_dim, output_fn, grad_scaler, empirical, finds_masks)
        if rates["damping"] is None and objective.is_one_mean:
            rates["damping"] = methods.DAMPING
        self.stats: dict[str, Any] = {}
        rates["weight_decay"] = 0.0 if weight_decay is None and method == "classic" else weight_decay
        super().__init__(given, rates, self._method.rule)
        self._plan_run(num_steps, epochs)
        decays = [group["weight_decay"] or 0 for group in self.param_groups]
        if (trainer := _internals.calling_trainer()) and trainer.args.weight_decay not in (0, *decays):
            warnings.warn(
                f"The Trainer's weight_decay={trainer.args.weight_decay} does not reach KFAC, which trains with "
                f"weight_decay={max(decays) or weight_decay}. Put 'weight_decay' among KFAC's keywords.",
                stacklevel=3,
            )
        if params is None:
            self._whole_model = weakref.ref(model)
        self._collector = Collector(self, model, objective, self._method)
        self._collector.curvature().warn_of_generic_blocks()
        self._hooks = ModelHooks(self._collector)

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for a gradient or curvature that was not finite."""
        counters = counters_of(self)
        return counters["skipped_steps"] + int(counters.get("masked_steps", 0))

    def curvature(self) -> FittedCurvature:
        """A copy of the present moving averages, as a matrix to compute with."""
        curvature = self._collector.curvature()
        states = curvature.read(curvature.complete_state(self.state))
        if not any(state["weight"] for state in states):
            raise RuntimeError("KFAC has measured no curvature yet. Take a step first, or use kfac.fit_curvature.")
        return FittedCurvature._of_blocks(curvature, states)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, also in mid-run. Their state is made at the next step."""
        super().add_param_group(param_group)
        self._method.prepare_group(self.param_groups[-1])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a copy of `state_dict`. Unless its arguments chose a method, it goes on with the saved one."""
        with self._loading(state_dict):
            super().load_state_dict(state_dict)

    def finish_in(self, steps: int) -> None:
        """Plan to end `steps` steps from now. It can be called again, also after the end, to go on."""
        if not self._plans_run():
            raise ValueError(_CLASSIC_HAS_NO_PLAN)
        super().finish_in(steps)

    def summary(self) -> str:
        """A table of each parameter's block and its memory."""
        collector = self._collector
        sizes = self._method.step_elements(collector.model, self._tracked(members_of(self.param_groups)))
        return collector.curvature().summary(collector.unseen, sizes)

    def remove_hooks(self) -> None:
        """Leave the model as it was. The optimizer can take no further step."""
        self._hooks.close()
        self._collector.take_passes()
        self._hooks.remove()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients. The curvature that came with them is dropped at the next backward pass."""
        super().zero_grad(set_to_none)
        self._collector.abandoned = True

    def step(self, closure: Callable[[], Any] | None = None, *, loss: Tensor | float | None = None) -> Any:
        """Take one step, and fill `stats`.

        Args:
            closure: Clears the gradients, runs forward and backward, and returns the loss. The adaptive modes need
                one. Adaptive damping calls it a second time now and then; otherwise it is called once.
            loss: Only reported.
        """
        method, collector = self._method, self._collector
        draws = GlobalDraws(next(collector.model.parameters()).device) if method.use_adaptive_damping else None
        with TWICE_DIFFERENTIABLE if method._adapts_step else nullcontext():
            earlier = collector.passes if collector.passes.count else None
            result = run_closure(closure)
            if closure is not None and method.needs_closure and collector.passes is earlier:
                raise ValueError(
                    "K-FAC's adaptive modes need the whole batch in the closure, and these gradients began before it. "
                    "Clear them in the closure, and accumulate inside it or not at all."
                )
            self._step(closure, result, loss, draws)
        return result

    def __getstate__(self) -> dict[str, Any]:
        # As dicts, so that a pickle names none of our private classes.
        own = self._collector
        parts = own.model, vars(own.objective), vars(self._method), vars(own.window), own.window_ranks
        return {**super().__getstate__(), "stats": self.stats, "parts": parts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(stored.upgrade_pickle(state))
        if "parts" in state:
            model, objective, settings, window, window_ranks = state.pop("parts")
            kind = methods.BY_RULE[state["_rule_name"]]
            version = stored.version_to_go_on_in(state["param_groups"][0], kind.newest_format)
            self._method = kind(**settings | {"format_version": version})
            self._collector = Collector(self, model, Objective(**objective), self._method)
            self._collector.window, self._collector.window_ranks = Sums(**window), window_ranks
            self._hooks = ModelHooks(self._collector)
        super().__setstate__(state)

    # Under torch.compile the step runs eagerly, as it branches on counters.
    @_internals.runs_eagerly
    @torch.no_grad()
    def _step(self, closure: Any, result: Any, loss: Tensor | float | None, draws: GlobalDraws | None) -> None:
        members, collector = members_of(self.param_groups), self._collector
        grads, curvature = self._gradients(members), collector.curvature(members)
        if not curvature.params or not (grads or several_processes()):
            return
        bound = self._cache.get("plan")
        if is_new := bound is None or not bound.fits(curvature, self.state):
            numbers = {id(group): number for number, group in enumerate(self.param_groups)}
            group_of = {key: numbers[id(members[key].group)] for key in curvature.params}
            bound = self._method.bind(self, curvature, group_of)
            if grads and only_asks_for_state(self, grads.values()) and not collector.has_measured:
                self._store(bound.state, members)
                return
        self._check_step(closure, result, bound, curvature.device)
        loss = loss_for_step(result if draws else loss, self._observed, result)
        self._hooks.close()
        ranks, are_averaged = collector.ranks()
        likes = curvature.likes() if ranks.size > 1 else {}
        if not (grads := grads if are_averaged else mean_gradients(ranks, grads, likes)):
            return
        with no_autocast(curvature.device):
            sums, linearisations = collector.take(ranks, likes)
            inputs = StepInputs(self.param_groups, grads, sums, linearisations, loss, ranks, collector.objective)
            stats = bound.step_(inputs)
        if is_new:
            self._store(bound.state, members)
        self._cache["plan"], curvature.fits_state = bound, True
        self._observed.clear()
        self._hooks.switch.is_on = self._method._adapts_step or collector.is_due()
        if draws is not None:
            bound.adapt_damping_(inputs, stats, partial(self._evaluate_again, closure, draws, curvature))
        self.stats.update(as_tensors(stats))
        if "model/end" in (shared := bound.state.shared):
            self._watch_horizon(shared["count"], shared["model/end"])
        if sums is not None and not stats["skipped"]:
            curvature.warn_of_blind_spots(bound.state.own, grads, collector.unseen)

    def _check_step(self, closure: Any, result: Any, bound: BoundStep, device: torch.device) -> None:
        if not self._hooks.remove.alive:
            raise RuntimeError("This KFAC's hooks were removed, so it cannot step. Build a new one.")
        if _cuda_graph.is_capturing(device):
            check_capturable(self.param_groups, device)
            if self._collector.is_first():
                _cuda_graph.refuse_capture(device, "K-FAC has no curvature yet", "Take a step outside the graph first.")
            if "captured" not in self._cache:
                warnings.warn(_REPLAYS_DO_NOT_MEASURE, stacklevel=2)
            # A graph holds only the addresses of the step's buffers.
            self._cache.setdefault("captured", set()).add(bound)
            self._collector.always_measures = True
        if not self._method.needs_closure:
            return
        if closure is None or (self._method.use_adaptive_damping and not is_scalar(result)):
            raise ValueError(
                "K-FAC's adaptive modes need step(closure), where the closure clears the gradients, runs forward and "
                "backward, and returns the loss. If your loop cannot give one, pass lr, momentum and damping."
            )
        if len({(float(group["lr"]), group["momentum"], group["damping"]) for group in self.param_groups}) > 1:
            raise ValueError("K-FAC's adaptive modes need one lr, momentum and damping. Give all groups the same.")

    def _evaluate_again(self, closure: Any, draws: GlobalDraws, curvature: ModelCurvature) -> Any:
        """The closure's loss with the random draws that it had. Gradients and buffers are left as they were."""
        grads = [(param, param.grad) for param in curvature.params.values()]
        buffers = [(buffer, buffer.clone()) for buffer in self._collector.model.buffers()]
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

    # What `VersionedOptimizer` asks of a subclass.

    def _format_version(self) -> int:
        return self._method.format_version

    def _rate_without_limit(self) -> float | None:
        return self._method.rate_without_limit

    def _check_group(self, group: dict[str, Any]) -> None:
        self._method.check_group(group)
        if group["damping"] is not None:
            check_not_negative("damping", group["damping"])

    def _restore(self, saved: SplitState, members: dict[str, Member]) -> SplitState:
        curvature = self._method.curvature_of(self._collector.model, members)
        complete = partial(self._method.completed, model=self._collector.model, members=members)
        shared = self._method.first_shared(next(iter(curvature.likes().values())))
        fresh = SplitState(shared, complete(curvature.init(curvature.params)))
        if stored.lacks_helms_entries(next(iter(members.values())).group, saved):
            saved = stored.upgraded(saved, shared, self._method.writes_gradients)
            saved = saved._replace(own=complete(saved.own))
        loaded = restored(saved, fresh, members)
        if self._plans_run():
            self._follow_own_length_(loaded.shared)
        return loaded

    def _plans_run(self) -> bool:
        return self._method.plans_run

    def _follow_trainer(self, total: int, done: int) -> None:
        # A scheduler brings its own decay, and leaves "initial_lr" in the groups.
        if not any("initial_lr" in group for group in self.param_groups):
            super()._follow_trainer(total, done)

    def _follow_stored_state(self) -> None:
        stored.upgrade_(self, self._method.first_shared, self._method.writes_gradients)
        super()._follow_stored_state()
        if "plan" in self._cache:
            self._cache["plan"].follow_state()

    def _forget_run(self) -> None:
        super()._forget_run()
        self._hooks.close()
        self._hooks.switch.is_on = True
        self._collector.reset()

    # The rest is `accumulate.inner.FollowsWindows`, which MultiSteps calls.

    def _start_windows(self, ranks: Callable[[], Ranks]) -> None:
        if self._method.needs_closure:
            problem = "K-FAC's adaptive modes need the whole batch in one closure"
        elif any(isinstance(block, EKFAC) for block in self._collector.curvature().blocks):
            problem = "EKFAC keeps activations until its step, and a window could not be saved with those"
        else:
            self._collector.window, self._collector.window_ranks = Sums(), ranks
            return
        raise ValueError(f"{problem}. Drop MultiSteps, and call backward() for each micro-batch before one step.")

    def _end_micro_batch(self, weight: float) -> None:
        self._hooks.close()
        self._collector.end_micro_batch(weight)

    def _close_window(self, factor: float) -> None:
        self._collector.window_factor = factor

    def _clear_window(self) -> None:
        self._collector.window, self._collector.window_factor = Sums(), 1.0

    @contextmanager
    def _loading(self, state_dict: dict[str, Any]) -> Iterator[None]:
        """Switch to the method that saved `state_dict`, if that is left open, and back if the load in here fails."""
        check_is_state_dict(state_dict)
        method = methods.for_saved_group(self._method, state_dict["param_groups"][0])
        before = [] if method is self._method else [(each, dict(vars(each))) for each in (self, self._collector)]
        if method.rule != self._rule_name:
            self._rule_name, self.defaults = method.rule, self.defaults | {"damping": method.default_damping}
            self.defaults["weight_decay"] = self.defaults["weight_decay"] or 0.0
        if before:
            self._method = method
            self._collector.use(method)
        try:
            yield
        except BaseException:
            for each, attributes in before:
                vars(each).update(attributes)
            raise

    def _saved_window(self) -> SplitState:
        return self._collector.save_window()

    def _load_window(self, saved: SplitState) -> None:
        self._collector.load_window(saved)
