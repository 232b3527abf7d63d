"""Many independent optimizers of one rule, each with its own weights, stepped in one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchlopt._tree import Tree
from torchlopt.learned.per_element import FusedStep, PerElementRule
from torchlopt.learned.rule import Rule
from torchlopt.transform.base import apply_updates


class ParticleOptimizers:
    """Weights, parameters, gradients and state all lead with the axes (partners, slots).

    With `in_place`, `step` may overwrite the parameters and the state, and is not differentiable.
    """

    def __init__(self, rule: Rule, thetas: Tree, in_place: bool) -> None:
        self._rule, self.thetas, self.in_place = rule, thetas, in_place
        self._fused = (
            FusedStep(rule, thetas, particle_axes=2) if in_place and isinstance(rule, PerElementRule) else None
        )

    def init(self, params: Tree, num_steps: Tensor) -> Tree:
        """Each particle's first state, for its own horizon."""

        def init(theta: Tree, params: Tree, num_steps: Tensor) -> Tree:
            return self._rule.opt_fn(theta).init(params, num_steps=num_steps)

        return _over_particles(init)(self.thetas, params, num_steps)

    def step(self, grads: Tree, state: Tree, params: Tree, loss: Tensor) -> tuple[Tree, Tree]:
        """The next parameters and state."""
        if self._fused and (stepped := self._fused(grads, state, params, loss=loss)) is not NotImplemented:
            return params, stepped

        def step(theta: Tree, grads: Tree, state: Tree, params: Tree, loss: Tensor) -> tuple[Tree, Tree]:
            updates, state = self._rule.opt_fn(theta).update(grads, state, params, loss=loss)
            return apply_updates(params, updates), state

        return _over_particles(step)(self.thetas, grads, state, params, loss)


def _over_particles(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.func.vmap(torch.func.vmap(function))
