"""`LearnedOptimizer`: a learned rule as a `torch.optim.Optimizer`."""

import functools
import hashlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from torchlopt import _cuda_graph
from torchlopt._distributed import several_processes
from torchlopt._precision import check_supported
from torchlopt._stored.learned import optimizer_attributes, without_later_weights
from torchlopt.learned import flattened, sharding
from torchlopt.learned.group_settings import warn_of_adamws_settings
from torchlopt.learned.guard import Guard, all_finite
from torchlopt.learned.io import Source, load
from torchlopt.learned.io.files import check_values
from torchlopt.learned.io.sources import DEFAULT_WEIGHTS, SHIPPED_WEIGHTS
from torchlopt.learned.kernels.steps import KernelStep
from torchlopt.learned.layout import marked_groups, roles_in
from torchlopt.learned.rule import Rule, Shape, Theta, check_needs, check_theta, rule_name
from torchlopt.learned.tensorwise import Marks, TensorwiseRule
from torchlopt.optim import adamw_settings
from torchlopt.optim.bridge import TransformOptimizer
from torchlopt.optim.groups import Member, check_is_state_dict, members_of, saved_shared_state
from torchlopt.optim.plan import BoundStep, Plan
from torchlopt.optim.resume import refill
from torchlopt.optim.state import SplitState, StateLayout, restored
from torchlopt.optim.transform_step import TransformStep
from torchlopt.transform.base import Transform, picklable

_LAYOUTS, _ROLES = ("jax_layout", "embedding"), ("output", "stack")


class LearnedOptimizer(TransformOptimizer):
    """Train with a learned rule in an ordinary PyTorch loop.

        optimizer = LearnedOptimizer(model, num_steps=2000)

    A step whose gradient or loss is not finite is skipped, with a warning.

    Args:
        params: Parameters, named parameters or param groups, as for any PyTorch optimizer. Or a module,
            whose embeddings and other tensors in JAX's layout are then marked, in groups of their own.
        weights: A weight file, a folder, a Hugging Face id, or a pair `(rule, theta)`. By default `Helm`'s, or the
            shipped weights that a loaded state was saved with. With Helm's rule, the settings mean what `Helm`'s do.
        num_steps: The number of optimizer steps in the run, for rules that plan for it.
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
    # Whether a module's output layer and stacks get groups of their own, and not only their treatment.
    _groups_by_role = False
    _momentum_dtype: torch.dtype | None = None

    def __init__(
        self,
        params: ParamsT | nn.Module,
        weights: Source | tuple[Rule, Theta] | None = None,
        num_steps: int | None = None,
        *,
        lr: float | Tensor | None = None,
        weight_decay: float | None = None,
        jax_layout: bool = False,
        embedding: bool = False,
        fused: bool | None = True,
        multi_device: bool | None = None,
        process_group: Any = None,
        **settings: Any,
    ) -> None:
        rule, theta, adamws = _resolve_with_adamws(DEFAULT_WEIGHTS if weights is None else weights, settings)
        rule, own_lr, own_decay = rule._as_drop_in()
        check_needs(rule, num_steps=num_steps)
        self._rule, self._guard, self._group_settings = rule, Guard(), rule._group_settings()
        # Frameworks pass AdamW's default, None.
        self._is_fused, self._follows_saved_weights = fused is not False, weights is None
        roles = dict.fromkeys(_ROLES if self._groups_by_role else (), False)
        self._marks: dict[str, Any] = {"jax_layout": jax_layout, "embedding": embedding} | roles | adamws
        self._roles = roles_in(params) if isinstance(params, nn.Module) and not self._groups_by_role else {}
        # Of each group as it was added. A sharding library may later put other tensors there.
        self._given_shapes: tuple[tuple[Shape, ...], ...] = ()
        super().__init__(
            marked_groups(params, self._groups_by_role) if isinstance(params, nn.Module) else params,
            _drop_in(rule, theta, self._is_fused, self._guard),
            own_lr if lr is None else lr,
            cast(float, own_decay if weight_decay is None else weight_decay),
            num_steps=num_steps,
            multi_device=multi_device,
            process_group=process_group,
        )
        if isinstance(params, nn.Module):
            self._whole_model = weakref.ref(params)
        if self._group_settings.accepted:
            # OneCycleLR and CyclicLR ask for it. It stays out of the groups, whose keys a checkpoint must all have.
            self.defaults.setdefault("momentum", None)
        elif rule._last_step:
            warn_of_adamws_settings(rule_name(rule), self.param_groups)

    @property
    def skipped_steps(self) -> int:
        """How many steps this object has skipped for a gradient or loss that was not finite."""
        return self._guard.skipped_steps

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, also in mid-run. Their state is made at the next step."""
        super().add_param_group(param_group)
        if self.param_groups[-1].get("momentum", 0) is None:
            del self.param_groups[-1]["momentum"]
        self._group_settings.note_added(self.param_groups)
        self._given_shapes += (flattened.shapes_of(self.param_groups[-1]),)

    def state_dict(self) -> dict[str, Any]:
        """The state, as for any PyTorch optimizer. Under FSDP2, call it on every rank: they pool Helm's factors."""
        self._consolidate()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a copy of `state_dict`. Where no weights were named, it goes on with the shipped ones there."""
        check_is_state_dict(state_dict)
        saved_rule, before = str(state_dict["param_groups"][0].get("rule")).partition(":")[0], vars(self).copy()
        try:
            if self._follows_saved_weights and saved_rule in SHIPPED_WEIGHTS.keys() - {rule_name(self._rule)}:
                self._switch_to(SHIPPED_WEIGHTS[saved_rule], saved_shared_state(state_dict).get("model/num_steps"))
            super().load_state_dict(state_dict)
        except BaseException:
            vars(self).update(before)
            raise

    def __getstate__(self) -> dict[str, Any]:
        names = "_rule", "_guard", "_marks", "_roles", "_given_shapes", "_is_fused", "_follows_saved_weights"
        return {**super().__getstate__(), **{name: getattr(self, name) for name in names}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_rule" in state:
            self._group_settings, state = state["_rule"]._group_settings(), optimizer_attributes(state)
        super().__setstate__(state)

    def _switch_to(self, weights: str, saved_num_steps: Tensor | None) -> None:
        rule, theta = load(weights)
        self._rule, _, decay = rule._as_drop_in()
        self._transform = _drop_in(rule, theta, self._is_fused, self._guard)
        self._rule_name, self._group_settings = self._transform.name, rule._group_settings()
        self._num_steps = self._num_steps or (None if saved_num_steps is None else int(saved_num_steps)) or None
        self._cache = {name: value for name, value in self._cache.items() if name == "captured"}
        kept = {name: value for name, value in self.defaults.items() if name not in adamw_settings.NAMES}
        self.defaults = kept | {"weight_decay": kept["weight_decay"] or decay}

    def _format_version(self) -> int:
        return self._group_settings.format_version

    def _rate_without_limit(self) -> float | None:
        return 1.0 if self._group_settings.accepted else None

    def _follow_stored_state(self) -> None:
        unstarted = self._group_settings.follow_stored_state(self.param_groups, self.state, self.defaults["lr"])
        self._cache["unstarted"] = unstarted
        if "plan" in self._cache and not unstarted.isdisjoint(self._cache["plan"].params):
            del self._cache["plan"]

    def _extra_defaults(self) -> dict[str, Any]:
        return self._marks

    def _check_group(self, group: dict[str, Any]) -> None:
        self._group_settings.check(group)
        for mark in (*_LAYOUTS, *_ROLES, "pretrained"):
            if not isinstance(value := group.get(mark, False), bool) and (mark, value) != ("pretrained", None):
                raise ValueError(
                    f"{mark} must be True or False, got {value!r}. "
                    "To mark some tensors, give them a param group of their own."
                )

    def _init_keywords(self, members: dict[str, Member]) -> dict[str, Any]:
        marks: dict[str, Any] = {
            mark: [key for key, member in members.items() if self._is_marked(member, mark)]
            for mark in (*_LAYOUTS, *(_ROLES if self._rule._reads_marks else ()))
        }
        if self._rule._reads_marks:
            marks["pretrained"] = {key: member.group.get("pretrained") for key, member in members.items()}
        if packings := self._cache.get("packings"):
            marks["packing"] = {key: member.group.get("packing", packings.get(key)) for key, member in members.items()}
        return super()._init_keywords(members) | marks

    def _is_marked(self, member: Member, mark: str) -> bool:
        return member.group.get(mark, member.param in self._roles.get(mark, ()))

    def _choose_packings(self, members: dict[str, Member]) -> None:
        """It depends on all trained parameters, also where the state is made for a few."""
        tensors = {}
        for key, member in members.items():
            check_supported(member.param, f"The {member.label}")
            jax_layout, embedding, *roles = (self._is_marked(member, mark) for mark in (*_LAYOUTS, *_ROLES))
            tensors[key] = member.param, Marks(jax_layout or embedding, embedding, *roles)
        self._cache["packings"] = self._group_settings.packings(tensors, self._momentum_dtype)

    def _takes(self, grad: Tensor) -> bool:
        return self._group_settings.takes(grad)

    def _step_settings(self, plan: Plan) -> Sequence[Mapping[str, Any]]:
        return self._group_settings.for_step(plan, self.param_groups)

    def _complete_state(self, members: dict[str, Member]) -> tuple[StateLayout, SplitState]:
        self._choose_packings(self._tracked(members))
        layout, parts = super()._complete_state(members)
        if self._group_settings.restarts:
            # Weights may have been loaded, or a table resized, since a checkpointer asked for the state.
            unstarted = self._cache.setdefault("unstarted", set())
            for key, entries in parts.own.items():
                if (param := members[key].param) in unstarted and param.grad is not None:
                    refill(entries, self._initial_state({key: members[key]})[1].own[key])
                if not self.state.get(param):
                    unstarted.add(param)
        return layout, parts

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
        step = self._group_settings.bind(plan, grads, lambda: self.param_groups, self._dense_step)
        self._cache.get("unstarted", set()).difference_update(plan.params)
        return step

    def _dense_step(self, plan: Plan, grads: list[Tensor]) -> BoundStep:
        assert isinstance(self._transform, _DropIn)
        if not self._cache.get("flattened"):
            self._cache["flattened"] = flattened.warn_if_flattened(self._rule, self.param_groups, self._given_shapes)
        self._consolidate()
        if (step := self._transform.bind_kernel(plan, grads)) is not None:
            return step
        update = self._transform.update_on(plan.device)
        if (settings := plan.rule_settings) is not None:
            rows = {key: settings.table[row] for key, row in zip(plan.members, settings.rows, strict=True)}
            update = functools.partial(update, settings=rows)
        return TransformStep(Transform(self._transform.init, update, name=self._transform.name), plan, self._verdict)

    def _verdict(self, grads: list[Tensor], loss: Tensor | None) -> Tensor | bool:
        check_needs(self._rule, loss=loss)
        return self._guard.allows(all_finite(grads), loss)

    def _run(self, plan: Plan, grads: list[Tensor], loss: Tensor | None) -> None:
        super()._run(plan, grads, loss)
        if plan.shards is not None:
            self._cache["unconsolidated"] = plan
        if self._rule._last_step:
            self._watch_horizon(plan.parts.shared["count"], plan.parts.shared[f"model/{self._rule._last_step}"])

    def _consolidate(self) -> None:
        if (plan := self._cache.pop("unconsolidated", None)) is not None:
            assert isinstance(self._rule, TensorwiseRule)
            sharding.consolidate(self._rule, plan)

    def _restore(self, saved: SplitState, members: dict[str, Member]) -> SplitState:
        self._choose_packings(self._tracked(members_of(self.param_groups)) | members)
        settings, dtype = self._group_settings, self._momentum_dtype
        marks = {key: {**settings.marks_of_saved(each, saved.own[key], dtype)} for key, each in members.items()}
        fresh = self._initial_state({key: each._replace(group=marks[key]) for key, each in members.items()})[1]
        own = {
            key: sharding.placed_as(settings.repacked(members[key].param, entries, fresh.own[key]), fresh.own[key])
            for key, entries in saved.own.items()
        }
        return restored(self._fitted(SplitState(saved.shared, own), fresh), fresh, members)

    def _fitted(self, saved: SplitState, fresh: SplitState) -> SplitState:
        """`saved`, with the entries that `fresh` has, where a subclass lets the two differ."""
        return saved


def _resolve_with_adamws(weights: Any, settings: dict[str, Any]) -> tuple[Rule, Theta, dict[str, Any]]:
    """Also those of `settings` that are AdamW's, if the rule takes them. Another may have its own of those names."""
    adamws = {name: value for name, value in settings.items() if name in adamw_settings.NAMES}
    rule, theta = _resolve(weights, {name: settings[name] for name in settings.keys() - adamws})
    if adamws and not rule._group_settings().accepted:
        return *_resolve(weights, settings), {}
    return rule, theta, adamws


def _resolve(weights: Any, settings: dict[str, Any]) -> tuple[Rule, Theta]:
    if not (isinstance(weights, tuple | list) and len(weights) == 2 and isinstance(weights[0], Rule)):
        return load(weights, **settings)
    if settings:
        raise TypeError(
            f"LearnedOptimizer got the unknown argument {next(iter(settings))!r}. A rule's settings go to the rule."
        )
    rule, theta = weights
    check_theta(rule, theta := rule._upgraded(theta))
    check_values(theta)
    return rule, {name: value.detach().clone() for name, value in theta.items()}


class _DropIn(Transform):
    """A rule's transform, which takes shards too, and the way to its kernels."""

    bind_kernel: Callable[[Plan, list[Tensor]], KernelStep | None] = staticmethod(lambda plan, grads: None)
    update_on: Callable[[torch.device], Callable[..., Any]]


@picklable
def _drop_in(rule: Rule, theta: Theta, fused: bool, guard: Guard) -> Transform:
    transform = rule.opt_fn(theta := rule._upgraded(theta))
    init, update = (functools.partial(function, rule, transform) for function in (sharding.init, sharding.update))
    drop_in = _DropIn(init, update, name=f"{rule_name(rule)}:{_fingerprint(theta)}")
    drop_in.update_on = functools.partial(_update_on, rule, theta)
    if isinstance(rule, TensorwiseRule) and rule._has_kernels:
        drop_in.bind_kernel = functools.partial(sharding.bind_kernel, rule, theta, guard, fused)
    return drop_in


def _update_on(rule: Rule, theta: Theta, device: torch.device) -> Callable[..., Any]:
    """With the weights already there. A copy in each step would make a GPU wait, and no CUDA graph can hold one."""
    placed = {name: _cuda_graph.to_device(value, device) for name, value in theta.items()}
    return functools.partial(sharding.update, rule, rule.opt_fn(placed))


def _fingerprint(theta: Theta) -> str:
    """Ties a state dict to the weights that made it. It is part of the saved format, and must never change."""
    digest, theta = hashlib.sha256(), without_later_weights(theta)
    for name in sorted(theta):
        digest.update(theta[name].float().cpu().numpy().astype("<f4").tobytes())
    return digest.hexdigest()[:12]
