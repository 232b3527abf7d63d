"""`TransformOptimizer`: any transform as a `torch.optim.Optimizer`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchlopt._checks import check_count
from torchlopt._precision import check_supported, is_supported, no_autocast, widen
from torchlopt.optim.entries import copied, moved, state_difference, unaliased
from torchlopt.optim.groups import FORMAT_VERSION, Member, check_saved_groups, check_settings, members_of
from torchlopt.optim.layout import Entries, SplitState, StateLayout, difference
from torchlopt.optim.loss import is_scalar, scalar_loss
from torchlopt.transform.base import Transform, apply_update_, check_transform


class TransformOptimizer(torch.optim.Optimizer):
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
    """

    def __init__(
        self,
        params: ParamsT,
        transform: Transform,
        lr: float | Tensor = 1.0,
        weight_decay: float = 0.0,
        *,
        num_steps: int | None = None,
    ) -> None:
        check_transform("transform", transform)
        if num_steps is not None:
            check_count("num_steps", num_steps)
        self._transform = transform
        self._num_steps = num_steps
        # Lightning calls our methods on a proxy, where an assignment would be lost: mutate, never rebind.
        self._observed: dict[str, Tensor] = {}
        self._cache: dict[str, Any] = {}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **self._extra_defaults()})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, also in mid-run. Their state is made at the next step."""
        if isinstance(param_group, dict):
            self._check_group({**self.defaults, **param_group})
        shared = self._shared_state() if self.param_groups else {}
        super().add_param_group(param_group)
        self.param_groups[-1].update(format_version=FORMAT_VERSION, rule=self._transform.name, shared_state=shared)

    def observe_loss(self, loss: Tensor | float) -> None:
        """Hand over the loss for the next step. It takes the place of a closure's, and `step(loss=)` of both."""
        self._observed["loss"] = scalar_loss(loss)

    def step(self, closure: Callable[[], Any] | None = None, *, loss: Tensor | float | None = None) -> Any:
        """Take one step.

        Args:
            closure: Called once, first, with gradients enabled. Its result is returned.
            loss: The loss, for rules that read it.
        """
        result = None
        if closure is not None:
            with torch.enable_grad():
                result = closure()
        self._step(loss, result)
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a copy of `state_dict`. One that does not fit raises `ValueError` and changes nothing."""
        restored: list[SplitState] = []

        # The base class would round our state to the parameters' dtype, so it is carried past it.
        def take(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            restored.append(self._restore(saved))
            return {**saved, "state": {}}

        def put(_: torch.optim.Optimizer) -> None:
            self._store(restored[0], members_of(self.param_groups))
            self._cache.clear()
            self._observed.clear()

        with self.register_load_state_dict_pre_hook(take), self.register_load_state_dict_post_hook(put, prepend=True):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_transform", "_num_steps", "_observed")}
        return {**super().__getstate__(), **own, "_cache": {}}

    def _extra_defaults(self) -> dict[str, Any]:
        """A subclass's own group settings."""
        return {}

    def _check_group(self, group: dict[str, Any]) -> None:
        check_settings(group)

    def _init_keywords(self, members: dict[str, Member]) -> dict[str, Any]:
        return {} if self._num_steps is None else {"num_steps": self._num_steps}

    def _allows_update(self, grads: dict[str, Tensor], extra: dict[str, Any]) -> bool:
        return True

    # Under torch.compile the step runs eagerly: tracing this bookkeeping would recompile it for each lr.
    @torch._disable_dynamo
    @torch.no_grad()
    def _step(self, loss: Tensor | float | None, closure_result: Any) -> None:
        members = members_of(self.param_groups)
        grads = {key: grad for key, member in members.items() if (grad := member.param.grad) is not None}
        if loss is None:
            loss = self._observed.get("loss", closure_result if is_scalar(closure_result) else None)
        extra = {} if loss is None else {"loss": scalar_loss(loss)}
        if grads:
            for key, grad in grads.items():
                if not is_supported(grad):
                    check_supported(grad, f"The gradient of {members[key].label}")
            with no_autocast(next(iter(grads.values())).device):
                layout, parts = self._complete_state(members)
                if not self._only_asks_for_state(grads.values()):
                    parts = self._advance(layout, parts, members, grads, extra)
            self._store(parts, members)
            self._cache["layout"] = layout
        self._observed.clear()

    def _only_asks_for_state(self, grads: Iterable[Tensor]) -> bool:
        """`torch.distributed.checkpoint` makes a fresh optimizer allocate by a step of zeros, which must not count."""
        return (
            not self.state
            and all(group["lr"] == 0 for group in self.param_groups)
            and not any(grad.any() for grad in grads)
        )

    def _advance(
        self,
        layout: StateLayout,
        parts: SplitState,
        members: dict[str, Member],
        grads: dict[str, Tensor],
        extra: dict[str, Any],
    ) -> SplitState:
        """Step the parameters that have a gradient, and return the state of all."""
        if len(grads) != len(layout.keys):
            self._check_separable(parts.shared, members)
        params = {key: members[key].param for key in grads}
        lr = {key: float(members[key].group["lr"]) for key in grads}
        weight_decay = {key: float(members[key].group["weight_decay"]) for key in grads}
        device = next(iter(params.values())).device
        before = SplitState(
            moved(parts.shared, device), {key: moved(parts.own[key], param.device) for key, param in params.items()}
        )
        state = layout.join(before)
        step_ = self._transform.step_
        stepped = step_(grads, state, params, lr=lr, weight_decay=weight_decay, **extra) if step_ else NotImplemented
        if stepped is not NotImplemented:
            after = layout.split(stepped, params)
        elif not self._allows_update(grads, extra):
            return parts
        else:
            wide_grads, wide_params = ({key: widen(t.detach()) for key, t in side.items()} for side in (grads, params))
            updates, state = self._transform.update(wide_grads, state, wide_params, **extra)
            after = unaliased(layout.split(state, params), [*params.values(), *grads.values()])
            self._check_result(updates, params, after, before, members)
            for key, param in params.items():
                apply_update_(param, updates[key], lr[key], weight_decay[key])
        return SplitState(after.shared, {**parts.own, **after.own})

    def _check_result(
        self, updates: Entries, params: Entries, after: SplitState, before: SplitState, members: dict[str, Member]
    ) -> None:
        if problem := difference(updates, params):
            raise ValueError(f"The update of {self._transform.name} {problem}. Return one update per parameter.")
        if problem := state_difference(after, before, members):
            raise ValueError(f"After the update of {self._transform.name}, {problem}. Give it its final form in init.")

    def _complete_state(self, members: dict[str, Member]) -> tuple[StateLayout, SplitState]:
        """The stored state, with first values for whatever trainable parameter has none. Stores nothing."""
        tracked = {
            key: member
            for key, member in members.items()
            if member.param.requires_grad or member.param.grad is not None or member.param in self.state
        }
        shared = self._shared_state()
        own = {key: self.state.get(member.param) for key, member in tracked.items()}
        layout = self._cache.get("layout")
        if layout is not None and layout.keys == own.keys() and None not in own.values():
            return layout, SplitState(shared, own)  # type: ignore[arg-type]
        layout, fresh = self._initial_state(tracked)
        if shared and difference(shared, fresh.shared):
            raise self._inseparable()
        return layout, SplitState(shared or fresh.shared, {key: own[key] or fresh.own[key] for key in own})

    def _initial_state(self, members: dict[str, Member]) -> tuple[StateLayout, SplitState]:
        for member in members.values():
            check_supported(member.param, f"The {member.label}")
        params = {key: widen(member.param.detach()) for key, member in members.items()}
        state = self._transform.init(params, **self._init_keywords(members))
        layout = StateLayout(state, params)
        return layout, unaliased(layout.split(state, params), params.values())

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

    def _shared_state(self) -> Entries:
        return self.param_groups[0]["shared_state"]

    def _store(self, parts: SplitState, members: dict[str, Member]) -> None:
        for group in self.param_groups:
            group["shared_state"] = parts.shared
        self.state.update((members[key].param, entries) for key, entries in parts.own.items())

    @torch.no_grad()
    def _restore(self, state_dict: dict[str, Any]) -> SplitState:
        """Check `state_dict` against a fresh state, and copy it to that state's dtypes and devices."""
        check_saved_groups(state_dict, self.param_groups, self._transform.name)
        groups = []
        saved_by_param: dict[Tensor, Entries | None] = {}
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            groups.append({**group, **saved, "params": group["params"]})
            # A schedule that ends at 0 may have rounded to just below it.
            self._check_group(groups[-1] | {"lr": abs(groups[-1]["lr"])})
            saved_by_param.update(zip(group["params"], map(state_dict["state"].get, saved["params"]), strict=True))
        members = members_of(groups)
        own = {key: entries for key, member in members.items() if (entries := saved_by_param[member.param]) is not None}
        saved_parts = SplitState(groups[0]["shared_state"], own)
        if not own:
            return SplitState({}, {})
        _, fresh = self._initial_state({key: members[key] for key in own})
        # Merely looking up `optimizer.state[p]` leaves an empty entry behind.
        saved_parts = SplitState(saved_parts.shared or fresh.shared, {key: own[key] or fresh.own[key] for key in own})
        if problem := state_difference(saved_parts, fresh, members):
            raise ValueError(f"This state dict belongs to another model or rule: {problem}.")
        return SplitState(
            copied(saved_parts.shared, fresh.shared),
            {key: copied(entries, fresh.own[key]) for key, entries in saved_parts.own.items()},
        )
