"""`LearnedOptimizer`: a learned rule as a `torch.optim.Optimizer`."""

import functools
import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from torchlopt import _cuda_graph
from torchlopt._distributed import several_processes
from torchlopt.learned import flattened, sharding
from torchlopt.learned.guard import Guard, all_finite
from torchlopt.learned.io import Source, load
from torchlopt.learned.io.files import check_values
from torchlopt.learned.io.sources import DEFAULT_WEIGHTS
from torchlopt.learned.kernels.steps import KernelStep, own_state
from torchlopt.learned.layout import marked_groups
from torchlopt.learned.rule import Rule, Shape, Theta, check_needs, check_theta, rule_name
from torchlopt.learned.tensorwise import TensorwiseRule
from torchlopt.optim.bridge import TransformOptimizer
from torchlopt.optim.groups import Member, members_of
from torchlopt.optim.plan import BoundStep, Plan
from torchlopt.optim.state import Entries, SplitState, restored
from torchlopt.optim.transform_step import TransformStep
from torchlopt.transform.base import Transform, picklable

# Values beyond these were most likely meant for AdamW.
_LEAST_USUAL_LR, _MOST_USUAL_DECAY = 0.02, 0.001


class LearnedOptimizer(TransformOptimizer):
    """Train with a learned rule in an ordinary PyTorch loop.

        optimizer = LearnedOptimizer(model.parameters(), num_steps=2000)

    A step whose gradient or loss is not finite is skipped, with a warning.

    Args:
        params: Parameters, named parameters or param groups, as for any PyTorch optimizer. Or a module,
            whose embeddings and other tensors in JAX's layout are then marked, in groups of their own.
        weights: A weight file, a folder, a Hugging Face id, or a pair `(rule, theta)`. The default comes with
            torchlopt, and needs no learning rate, schedule or loss.
        num_steps: The number of optimizer steps in the run, for rules that plan for it, as the default does.
        lr: Multiplies the rule's step and the decay. By default 1, at which a rule acts as it was trained
            to. Celo2 alone has no scale of its own: its default is 1e-3, and should be tuned.
        weight_decay: Share of each parameter removed per step at `lr` 1. By default 0.
        jax_layout: The tensors have their axes in JAX's order. Set it per group.
        embedding: The tensors are embeddings, which implies `jax_layout`. Set it per group.
        fused: Use the fused kernel where it serves. False always runs the plain torch code.
        multi_device, process_group: As for `TransformOptimizer`. They concern only rules that read the loss.
        **settings: Replace settings of the weight file, such as `step_mult`.
    """

    _rule_counts_steps = True
    # Whether a weight_decay of None stays, the marks that only a subclass's groups have, and a warning's cure.
    _chooses_decay = False
    _more_marks: tuple[str, ...] = ()
    _past_the_end = "To go on, build a new one with the num_steps that remain, and load no state."
    # Of each group as it was added. A sharding library may later put other tensors there.
    _given_shapes: tuple[tuple[Shape, ...], ...] = ()

    def __init__(
        self,
        params: ParamsT | nn.Module,
        weights: Source | tuple[Rule, Theta] = DEFAULT_WEIGHTS,
        num_steps: int | None = None,
        *,
        lr: float | Tensor | None = None,
        weight_decay: float | None = None,
        jax_layout: bool = False,
        embedding: bool = False,
        fused: bool = True,
        multi_device: bool | None = None,
        process_group: Any = None,
        **settings: Any,
    ) -> None:
        rule, theta = _resolve(weights, settings)
        rule, own_lr, own_decay = rule._as_drop_in()
        check_needs(rule, num_steps=num_steps)
        self._rule, self._guard = rule, Guard()
        self._marks = {"jax_layout": jax_layout, "embedding": embedding} | dict.fromkeys(self._more_marks, False)
        super().__init__(
            marked_groups(params) if isinstance(params, nn.Module) else params,
            _drop_in(rule, theta, fused, self._guard),
            own_lr if lr is None else lr,
            own_decay if weight_decay is None and not self._chooses_decay else cast(float, weight_decay),
            num_steps=num_steps,
            multi_device=multi_device,
            process_group=process_group,
        )
        if rule._last_step:
            _warn_of_adamws_settings(rule, self._step_settings())

    @property
    def skipped_steps(self) -> int:
        """How many steps this object has skipped for a gradient or loss that was not finite."""
        return self._guard.skipped_steps

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, also in mid-run. Their state is made at the next step."""
        super().add_param_group(param_group)
        self._given_shapes += (flattened.shapes_of(self.param_groups[-1]),)

    def state_dict(self) -> dict[str, Any]:
        """The state, as for any PyTorch optimizer. Under FSDP2, call it on every rank: they pool Helm's factors."""
        self._consolidate()
        return super().state_dict()

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_rule", "_guard", "_marks", "_given_shapes")}
        return {**super().__getstate__(), **own}

    def _extra_defaults(self) -> dict[str, Any]:
        return self._marks

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        for mark in self._marks:
            if not isinstance(group.get(mark), bool):
                raise ValueError(
                    f"{mark} must be True or False, got {group.get(mark)!r}. "
                    "To mark some tensors, give them a param group of their own."
                )

    def _init_keywords(self, members: dict[str, Member]) -> dict[str, Any]:
        marks = {mark: [key for key, member in members.items() if member.group[mark]] for mark in self._marks}
        return super()._init_keywords(members) | marks

    def _starts_in_new_memory(self) -> bool:
        return self._rule._starts_in_new_memory or self._rule._starts_from_shapes

    def _shared_loss(self, loss: Tensor, device: torch.device) -> Tensor | None:
        if not self._rule.needs_loss and several_processes():
            # It could only make this rank skip a step that the others take.
            return None
        if loss.device != device:
            _cuda_graph.refuse_capture(device, "the loss is on the host", "Pass the loss as the tensor that it was.")
        return super()._shared_loss(loss, device)

    def _bound_step(self, plan: Plan, grads: list[Tensor]) -> BoundStep:
        assert isinstance(self._transform, _DropIn)
        if not self._cache.get("flattened"):
            self._cache["flattened"] = flattened.warn_if_flattened(self._rule, self.param_groups, self._given_shapes)
        if (step := self._transform.bind_kernel(plan, grads)) is not None:
            return step
        self._consolidate()
        return TransformStep(self._transform, plan, self._verdict)

    def _verdict(self, grads: list[Tensor], loss: Tensor | None) -> Tensor | bool:
        check_needs(self._rule, loss=loss)
        return self._guard.allows(all_finite(grads), loss)

    def _run(self, plan: Plan, grads: list[Tensor], loss: Tensor | None) -> None:
        super()._run(plan, grads, loss)
        if isinstance(plan.step, KernelStep) and plan.step.bound.binding.shards is not None:
            self._cache["unconsolidated"] = True
        if self._rule._last_step and "passed_horizon" not in self._cache:
            self._watch_horizon(plan.parts.shared)

    def _watch_horizon(self, shared: Entries) -> None:
        if "horizon_readers" not in self._cache:
            self._cache["horizon_readers"] = _cuda_graph.LateReader(), _cuda_graph.LateReader()
        counts, horizons = self._cache["horizon_readers"]
        count, horizon = counts.read(shared["count"]), horizons.read(shared[f"model/{self._rule._last_step}"])
        if horizon and count > horizon:
            self._cache["passed_horizon"] = True
            warnings.warn(
                f"{type(self).__name__} has passed the {int(horizon)} steps that it planned for, and its steps are now "
                f"too small to train. {self._past_the_end}",
                stacklevel=2,
            )

    def _consolidate(self) -> None:
        if self._cache.pop("unconsolidated", False):
            assert isinstance(self._rule, TensorwiseRule)
            params = [member.param for member in members_of(self.param_groups).values() if member.param in self.state]
            sharding.consolidate(self._rule, params, [own_state(self.state[param]) for param in params])

    def _restore(self, saved: SplitState, members: dict[str, Member]) -> SplitState:
        fresh = self._initial_state(members)[1]
        return restored(sharding.placed_as(saved, fresh), fresh, members)


def _warn_of_adamws_settings(rule: Rule, groups: Sequence[Mapping[str, Any]]) -> None:
    groups = [group for group in groups if not any(getattr(value, "is_meta", False) for value in group.values())]
    if any(0 < group["lr"] < _LEAST_USUAL_LR for group in groups):
        warnings.warn(
            f"{rule_name(rule)} chooses its own step size, and lr only multiplies it, so an lr below {_LEAST_USUAL_LR} "
            "hardly trains. Leave lr out, or set it to 1.",
            stacklevel=3,
        )
    if any(group["lr"] * group["weight_decay"] > _MOST_USUAL_DECAY for group in groups):
        warnings.warn(
            f"{rule_name(rule)} decays the weights itself, and weight_decay is a further share removed at every step, "
            "not scaled by a learning rate as AdamW's is. Leave weight_decay out.",
            stacklevel=3,
        )


def _resolve(weights: Any, settings: dict[str, Any]) -> tuple[Rule, Theta]:
    if not (isinstance(weights, tuple | list) and len(weights) == 2 and isinstance(weights[0], Rule)):
        return load(weights, **settings)
    if settings:
        raise TypeError(
            f"LearnedOptimizer got the unknown argument {next(iter(settings))!r}. A rule's settings go to the rule."
        )
    rule, theta = weights
    check_theta(rule, theta)
    check_values(theta)
    return rule, {name: value.detach().clone() for name, value in theta.items()}


class _DropIn(Transform):
    """A rule's transform, which takes shards too, and the way to its kernels."""

    bind_kernel: Callable[[Plan, list[Tensor]], KernelStep | None] = staticmethod(lambda plan, grads: None)


@picklable
def _drop_in(rule: Rule, theta: Theta, fused: bool, guard: Guard) -> Transform:
    transform = rule.opt_fn(theta)
    init, update = (functools.partial(function, rule, transform) for function in (sharding.init, sharding.update))
    drop_in = _DropIn(init, update, name=f"{rule_name(rule)}:{_fingerprint(theta)}")
    if isinstance(rule, TensorwiseRule) and rule._has_kernels:
        drop_in.bind_kernel = functools.partial(KernelStep.bind, rule, theta, guard, fused)
    return drop_in


def _fingerprint(theta: Theta) -> str:
    """Ties a state dict to the weights that made it. It is part of the saved format, and must never change."""
    digest = hashlib.sha256()
    for name in sorted(theta):
        digest.update(theta[name].float().cpu().numpy().astype("<f4").tobytes())
    return digest.hexdigest()[:12]
