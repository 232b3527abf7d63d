"""The rules that run one small MLP at every element, and so can run on the fused kernels.

    step = gain * d * exp(exp_mult * a),    (d, a) = MLP(normalised inputs)

A rule supplies its inputs, and at each step the MLP's weights and the gain.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torchlopt._precision import no_autocast, widen
from torchlopt._tree import Tree, tree_flatten, tree_flatten_named, tree_map
from torchlopt.learned import kernels
from torchlopt.learned.features import Accumulators, Features, normaliser
from torchlopt.learned.guard import Guard
from torchlopt.learned.layout import layout_marks
from torchlopt.learned.network import NetworkShape, run_at_each_element, unpack
from torchlopt.learned.rule import DeclaredRule, Theta, cast, rule_name
from torchlopt.transform.base import Transform
from torchlopt.transform.schedules import new_counter


class Steering(NamedTuple):
    """The packed MLP and the gain for this step, each with a first axis of 1 or of the number of tensors."""

    networks: Tensor
    gains: Tensor


class PerElementRule(DeclaredRule):
    """Its state is `{"count": steps taken, "tensors": each parameter's accumulators}`."""

    _features: ClassVar[Features]

    @property
    @abstractmethod
    def _network_shape(self) -> NetworkShape: ...

    @abstractmethod
    def _prepare(self, theta: Theta) -> Theta:
        """Whatever the steps need that depends on theta alone. It includes the "decays"."""

    @abstractmethod
    def _steer(self, prepared: Theta, count: Tensor) -> Steering: ...

    def _transform(self, theta: Theta) -> Transform:
        def init(params: Tree, *, jax_layout: bool | Collection[str] = False) -> Tree:
            names, leaves, spec = tree_flatten_named(params)
            tensors = map(self._features.init, leaves, layout_marks(names, jax_layout))
            return {"count": new_counter(leaves), "tensors": spec.unflatten(tensors)}

        def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
            if params is None:
                raise ValueError(f"{rule_name(self)} reads the parameters. Call update(grads, state, params).")
            with no_autocast(state["count"].device):
                return self._update(theta, grads, state, params)

        return Transform(init, update, name=rule_name(self), step_=FusedStep(self, theta))

    def _update(self, theta: Theta, grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        params, spec = tree_flatten(tree_map(widen, params))
        updates, tensors = [widen(grad) for grad in spec.flatten_up_to(grads)], spec.flatten_up_to(state["tensors"])
        if present := [index for index, param in enumerate(params) if param.numel()]:
            prepared = self._prepare(cast(theta, max(params, key=lambda param: param.element_size())))
            networks, gains = (
                part.expand(len(present), *part.shape[1:]) for part in self._steer(prepared, state["count"])
            )
            for index, network, gain in zip(present, networks, gains, strict=True):
                param = params[index]
                grad, decays, network, gain = (x.to(param) for x in (updates[index], prepared["decays"], network, gain))
                inputs, tensors[index] = self._features.advance(grad, param, tensors[index], decays)
                updates[index] = -gain * self._direction(network, inputs, param.shape)
        return spec.unflatten(updates), {"count": state["count"] + 1, "tensors": spec.unflatten(tensors)}

    def _direction(self, network: Tensor, inputs: list[Tensor], shape: torch.Size) -> Tensor:
        (matrix, bias), *rest = unpack(network, self._network_shape.sizes(self._features.count))
        scales = torch.cat([normaliser(block, self._features.norm_eps) for block in inputs])
        d, a = run_at_each_element([(scales.unsqueeze(1) * matrix, bias), *rest], inputs, shape)
        return d * torch.exp(self._network_shape.exp_mult * a)


class FusedStep:
    """A rule's in-place step on the kernels. It returns NotImplemented for tensors that they do not serve.

    With `particle_axes`, theta, the parameters and the state all have that many leading axes, over
    which the optimizers are independent. `over_particles` then maps a function over one such axis.
    """

    def __init__(
        self,
        rule: PerElementRule,
        theta: Theta,
        particle_axes: int = 0,
        over_particles: Callable[[Any], Any] = lambda function: function,
    ) -> None:
        self._rule, self._theta, self._particle_axes = rule, theta, particle_axes
        self._over_particles = over_particles
        self._prepared: dict[torch.device, Theta] = {}

    @torch.no_grad()
    def __call__(
        self,
        grads: Tree,
        state: Tree,
        params: Tree,
        *,
        lr: Tree = None,
        weight_decay: Tree = None,
        guard: Guard | None = None,
        **extra: Any,
    ) -> Tree:
        params, spec = tree_flatten(params)
        backend = kernels.backend_for(params)
        if backend is None:
            return NotImplemented
        tensors: list[Accumulators] = [dict(entries) for entries in spec.flatten_up_to(state["tensors"])]
        rows = zip(
            params,
            spec.flatten_up_to(grads),
            tensors,
            [1.0] * len(params) if lr is None else spec.flatten_up_to(lr),
            [0.0] * len(params) if weight_decay is None else spec.flatten_up_to(weight_decay),
            strict=True,
        )
        features = self._rule._features
        operands = [kernels.Operand(features, self._particle_axes, *row) for row in rows if row[0].numel()]
        if operands:
            with no_autocast(params[0].device):
                prepared = self._prepared_on(params[0].device)
                steering = self._over_particles(self._rule._steer)(prepared, self._flat(state["count"]))
                with backend(features, operands, prepared["decays"]) as passes:
                    finite = passes.sum_squares()
                    if guard is not None and not guard.allows(finite, extra.get("loss")):
                        return state
                    passes.accumulate()
                    passes.apply(self._rule._network_shape, *steering)
        return {"count": state["count"] + 1, "tensors": spec.unflatten(tensors)}

    def _prepared_on(self, device: torch.device) -> Theta:
        if device not in self._prepared:
            theta = {name: self._flat(value.detach().to(device, torch.float32)) for name, value in self._theta.items()}
            self._prepared[device] = self._over_particles(self._rule._prepare)(theta)
        return self._prepared[device]

    def _flat(self, tensor: Tensor) -> Tensor:
        """`tensor` with its particle axes, if any, joined into one."""
        return tensor.flatten(0, self._particle_axes - 1) if self._particle_axes else tensor
