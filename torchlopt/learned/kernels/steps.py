"""A rule's kernel as the step of a plan, and as a transform's `step_`."""

import copy
from collections.abc import Callable
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor

from torchlopt._precision import no_autocast
from torchlopt._tree import Tree, flatten_quickly
from torchlopt.learned.guard import Guard
from torchlopt.learned.kernels import dispatch
from torchlopt.learned.kernels.bound import BoundKernel, addresses
from torchlopt.learned.kernels.interface import Binding
from torchlopt.learned.kernels.row_exchange import RowExchange
from torchlopt.learned.rule import Theta, check_needs
from torchlopt.optim.plan import Plan
from torchlopt.optim.state import Entries
from torchlopt.optim.step_sizes import StepSizes

_OWN, _MODEL = "tensors/", "model/"


class KernelStep:
    """The `BoundStep` of a rule that has a kernel for a plan's tensors."""

    def __init__(self, bound: BoundKernel, present: list[int], entries: list[Entries]) -> None:
        self.bound, self._present, self._entries = bound, present, entries
        self._addresses, self.is_whole = self._state_addresses(), bound.binding.shards is None

    @classmethod
    def bind(
        cls,
        rule: Any,
        theta: Theta,
        guard: Guard,
        fused: bool,
        plan: Plan,
        grads: list[Tensor],
        exchange: RowExchange | None,
    ) -> Self | None:
        """None if no kernel serves."""
        present = [place for place, param in enumerate(plan.params) if param.numel()]
        keys, shared, sizes = list(plan.members), plan.parts.shared, copy.copy(plan.step_sizes)
        own, sizes.rows = [plan.parts.own[keys[place]] for place in present], [sizes.rows[place] for place in present]
        params, states = [plan.params[place] for place in present], [own_state(entries) for entries in own]
        binding = Binding(rule, theta, params, states, _under(_MODEL, shared), shared["count"], sizes, guard)
        binding.exchange = exchange
        binding.settings = plan.rule_settings
        bound = dispatch.bind(binding, [grads[place] for place in present], compiled=fused, plain=True)
        if bound is None:
            return None
        for entries, state in zip(own, states, strict=True):
            entries.update((_OWN + name, value) for name, value in state.items())
        shared.update({_MODEL + name: value for name, value in binding.model.items()}, count=binding.count)
        # The optimizer's dicts alone hold the state, so that what a user moves off the device is freed.
        binding.states, plan.shards = [], binding.shards
        return cls(bound, present, [shared, *own])

    def fits(self, grads: list[Tensor]) -> bool:
        grads = [grads[place] for place in self._present]
        return self._state_addresses() == self._addresses and self.bound.fits(self.bound.binding.params, grads)

    def __call__(self, grads: list[Tensor], loss: Tensor | None) -> None:
        binding = self.bound.binding
        check_needs(binding.rule, loss=loss)
        self.bound.step(binding.params, [grads[place] for place in self._present], loss)

    def _state_addresses(self) -> list[Any]:
        return addresses(list(chain.from_iterable(map(dict.values, self._entries))))


class InPlaceStep:
    """A transform's `step_`. It returns NotImplemented for tensors that no compiled kernel serves.

    It keeps its last binding, and uses it again while it is handed the state that it returned. The other
    arguments are those of `Binding`.
    """

    def __init__(
        self,
        rule: Any,
        theta: Theta,
        particle_axes: int = 0,
        over_particles: Callable[[Any], Any] = lambda function: function,
    ) -> None:
        self._rule, self._theta, self._particles = rule, theta, (particle_axes, over_particles)
        self._cache: dict[Any, Any] = {}
        self._last: tuple[BoundKernel, list[Any]] | None = None

    @torch.no_grad()
    def __call__(
        self,
        grads: Tree,
        state: Tree,
        params: Tree,
        *,
        lr: Tree = None,
        weight_decay: Tree = None,
        loss: Tensor | float | None = None,
        guard: Guard | None = None,
        **extra: Any,
    ) -> Tree:
        check_needs(self._rule, loss=loss)
        if (found := self.bind(grads, state, params, lr, weight_decay, guard)) is None:
            return NotImplemented
        (bound, state), (params, spec) = found, flatten_quickly(params)
        pairs = [pair for pair in zip(params, spec.flatten_up_to(grads), strict=True) if pair[0].numel()]
        params, grads = map(list, zip(*pairs, strict=True))
        with no_autocast(params[0].device):
            bound.step(params, grads, None if loss is None else torch.as_tensor(loss))
        # The caller may have differentiated through this state.
        torch.autograd.graph.increment_version(bound.state_tensors())
        return state

    def bind(
        self,
        grads: Tree,
        state: Tree,
        params: Tree,
        lr: Tree = None,
        weight_decay: Tree = None,
        guard: Guard | None = None,
    ) -> tuple[BoundKernel, Tree] | None:
        """The kernel for the tensors that have elements, and the state that it steps in place."""
        params, spec = flatten_quickly(params)
        tensors = [dict(entries) for entries in spec.flatten_up_to(state["tensors"])]
        lrs = [1.0] * len(params) if lr is None else spec.flatten_up_to(lr)
        decays = [0.0] * len(params) if weight_decay is None else spec.flatten_up_to(weight_decay)
        rows = [
            row for row in zip(params, spec.flatten_up_to(grads), tensors, lrs, decays, strict=True) if row[0].numel()
        ]
        if not rows:
            return None
        params, grads, states, lrs, decays = map(list, zip(*rows, strict=True))
        with no_autocast(params[0].device):
            bound = self._bound(params, grads, states, state, guard)
        if bound is None:
            return None
        binding = bound.binding
        binding.step_sizes.update([{"lr": a, "weight_decay": b} for a, b in zip(lrs, decays, strict=True)])
        return bound, {"count": binding.count, "model": dict(binding.model), "tensors": spec.unflatten(tensors)}

    def _bound(
        self, params: list[Tensor], grads: list[Tensor], states: list[Entries], state: Tree, guard: Guard | None
    ) -> BoundKernel | None:
        if self._last is not None:
            bound, lay_at = self._last
            given = [state["count"], *state["model"].values(), *chain.from_iterable(map(dict.values, states))]
            if bound.binding.guard is guard and addresses(given) == lay_at and bound.fits(params, grads):
                return bound
        sizes = StepSizes(params, range(len(params)), len(params))
        # A caller may keep these few numbers, or share them between states.
        model, count = {name: value.clone() for name, value in state["model"].items()}, state["count"].clone()
        binding = Binding(self._rule, self._theta, params, states, model, count, sizes, guard, None, *self._particles)
        binding.cache = self._cache
        fresh = dispatch.bind(binding, grads, compiled=True, plain=False)
        self._last = None if fresh is None else (fresh, addresses(fresh.state_tensors()))
        return fresh


def own_state(entries: Entries) -> Entries:
    """What an optimizer keeps for one parameter, by the rule's names."""
    return _under(_OWN, entries)


def _under(prefix: str, entries: Entries) -> Entries:
    return {name.removeprefix(prefix): value for name, value in entries.items() if name.startswith(prefix)}
