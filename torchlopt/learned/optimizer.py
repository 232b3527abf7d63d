"""`LearnedOptimizer`: a learned rule as a `torch.optim.Optimizer`."""

import functools
import hashlib
import os
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchlopt.learned.files import check_values, load
from torchlopt.learned.guard import Guard, all_finite
from torchlopt.learned.per_element import FusedStep
from torchlopt.learned.rule import Rule, Theta, check_theta, rule_name
from torchlopt.optim.bridge import TransformOptimizer
from torchlopt.optim.groups import Member
from torchlopt.transform.base import Transform, picklable


class LearnedOptimizer(TransformOptimizer):
    """Train with a learned rule in an ordinary PyTorch loop.

    A step whose gradient or loss is not finite is skipped, with a warning.

    Args:
        params: Parameters, named parameters or param groups, as for any PyTorch optimizer.
        weights: A weight file, or a pair `(rule, theta)`.
        num_steps: The length of the run, for rules that ask for it.
        lr: Multiplies the rule's step and the decay. At 1 the rule acts as it was trained to.
        weight_decay: Share of each parameter removed per step at `lr` 1.
        jax_layout: The tensors have their axes in JAX's order, as embeddings do. Set it per group.
        fused: Use the fused kernel where it serves. False always runs the plain torch code.
        **settings: Replace settings of the weight file, such as `step_mult`.
    """

    def __init__(
        self,
        params: ParamsT,
        weights: str | os.PathLike[str] | tuple[Rule, Theta],
        num_steps: int | None = None,
        *,
        lr: float | Tensor = 1.0,
        weight_decay: float = 0.0,
        jax_layout: bool = False,
        fused: bool = True,
        **settings: Any,
    ) -> None:
        rule, theta = _resolve(weights, settings)
        self._guard = Guard()
        self._jax_layout = jax_layout
        super().__init__(params, _drop_in(rule, theta, fused, self._guard), lr, weight_decay, num_steps=num_steps)

    @property
    def skipped_steps(self) -> int:
        """How many steps this object has skipped for a gradient or loss that was not finite."""
        return self._guard.skipped_steps

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_guard": self._guard}

    def _extra_defaults(self) -> dict[str, Any]:
        return {"jax_layout": self._jax_layout}

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        if not isinstance(group.get("jax_layout"), bool):
            raise ValueError(
                f"jax_layout must be True or False, got {group.get('jax_layout')!r}. "
                "To mark some tensors, give them a param group of their own."
            )

    def _init_keywords(self, members: dict[str, Member]) -> dict[str, Any]:
        marked = [key for key, member in members.items() if member.group["jax_layout"]]
        return {**super()._init_keywords(members), "jax_layout": marked}

    def _allows_update(self, grads: dict[str, Tensor], extra: dict[str, Any]) -> bool:
        return self._guard.allows(all_finite(grads.values()), extra.get("loss"))


def _resolve(weights: Any, settings: dict[str, Any]) -> tuple[Rule, Theta]:
    if isinstance(weights, str | os.PathLike):
        return load(weights, **settings)
    if not (isinstance(weights, tuple | list) and len(weights) == 2 and isinstance(weights[0], Rule)):
        raise TypeError(f"weights must be a weight file's path or a pair (rule, theta), got {type(weights).__name__}.")
    if settings:
        raise TypeError(
            f"LearnedOptimizer got the unknown argument {next(iter(settings))!r}. A rule's settings go to the rule."
        )
    rule, theta = weights
    check_theta(rule, theta)
    check_values(theta)
    return rule, {name: value.detach().clone() for name, value in theta.items()}


@picklable
def _drop_in(rule: Rule, theta: Theta, fused: bool, guard: Guard) -> Transform:
    transform = rule.opt_fn(theta)
    step_ = (
        functools.partial(transform.step_, guard=guard) if fused and isinstance(transform.step_, FusedStep) else None
    )
    return Transform(transform.init, transform.update, name=f"{rule_name(rule)}:{_fingerprint(theta)}", step_=step_)


def _fingerprint(theta: Theta) -> str:
    """Ties a state dict to the weights that made it. It is part of the saved format, and must never change."""
    digest = hashlib.sha256()
    for name in sorted(theta):
        digest.update(theta[name].float().cpu().numpy().astype("<f4").tobytes())
    return digest.hexdigest()[:12]
