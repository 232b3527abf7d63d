"""Many independent optimizers of one rule, each with its own weights, stepped in one call.

Weights, parameters, gradients and state all lead with the axes (partners, slots).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchlopt._replay import Replayed
from torchlopt._tree import Tree
from torchlopt.learned.rule import Rule, rule_name
from torchlopt.learned.tensorwise import TensorwiseRule
from torchlopt.transform.base import apply_updates


class ParticleRule:
    """A rule's functions under `vmap`. It outlives any one theta, and so keeps their recordings."""

    def __init__(self, rule: Rule, replay: bool) -> None:
        self.rule, self._replay = rule, replay
        self._recordings: dict[str, Replayed] = {}

    def init(self, thetas: Tree, params: Tree, num_steps: Tensor) -> Tree:
        """Each particle's first state, for its own horizon."""

        def init(theta: Tree, params: Tree, num_steps: Tensor) -> Tree:
            return self.rule.opt_fn(theta).init(params, num_steps=num_steps)

        return torch.func.vmap(torch.func.vmap(init))(thetas, params, num_steps)

    def step(self, thetas: Tree, grads: Tree, state: Tree, params: Tree, loss: Tensor) -> tuple[Tree, Tree]:
        """The next parameters and state, in plain torch code."""

        def step(theta: Tree, grads: Tree, state: Tree, params: Tree, loss: Tensor) -> tuple[Tree, Tree]:
            updates, state = self.rule.opt_fn(theta).update(grads, state, params, loss=loss)
            return apply_updates(params, updates), state

        return self.mapped(torch.func.vmap(step))(thetas, grads, state, params, loss)

    def mapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`vmap(function)`, replayed where it can be. Functions are told apart by name."""
        if function.__name__ not in self._recordings:
            self._recordings[function.__name__] = Replayed(
                torch.func.vmap(function), f"the rule {rule_name(self.rule)}"
            )
        replayed = self._recordings[function.__name__]

        def run(*arguments: Tree) -> Any:
            replay = replayed.recording_for(*arguments) if self._replay and not torch.is_grad_enabled() else None
            return replay() if replay else replayed.function(*arguments)

        return run


class ParticleOptimizers:
    """`rule` under the weights `thetas`. With `in_place`, `step` may overwrite the parameters and the state."""

    def __init__(self, rule: ParticleRule, thetas: Tree, in_place: bool) -> None:
        self._rule, self.thetas = rule, thetas
        self._fused: Callable[..., Tree] | None = None
        if in_place and isinstance(rule.rule, TensorwiseRule):
            self._fused = rule.rule._fused_step(thetas, particle_axes=2, over_particles=rule.mapped)

    def step(self, grads: Tree, state: Tree, params: Tree, loss: Tensor) -> tuple[Tree, Tree]:
        """The next parameters and state."""
        if self._fused and (stepped := self._fused(grads, state, params, loss=loss)) is not NotImplemented:
            return params, stepped
        return self._rule.step(self.thetas, grads, state, params, loss)
