"""renn's rules that weigh the last `tau` gradients, `G`, oldest first (Maheswaranathan et al. 2021).

Each vector of weights starts uniformly distributed from its `base` to `base + scale`.
"""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from torchlopt._checks import check_count, check_finite
from torchlopt.learned.rule import Theta, Weight, uniform
from torchlopt.learned.tensorwise import Leaf, Marks, State, Stepped, TensorwiseRule
from torchlopt.linalg import safe_sqrt


@dataclass(frozen=True)
class _History(TensorwiseRule):
    tau: int = 8

    _kept: ClassVar[tuple[str, ...]] = ("grads",)

    def __post_init__(self) -> None:
        check_count("tau", self.tau, minimum=len(self._kept), maximum=1024)
        for field in dataclasses.fields(self):
            check_finite(field.name, getattr(self, field.name))

    def _init_tensor(self, theta: Theta, param: Tensor, marks: Marks) -> State:
        return {name: torch.stack([torch.zeros_like(param)] * self.tau, -1) for name in self._kept}


def _pushed(history: Tensor, newest: Tensor) -> Tensor:
    return torch.cat([history[..., 1:], newest.unsqueeze(-1)], -1)


@dataclass(frozen=True)
class Linear(_History):
    """`update = -sum(theta_grad[i] * G[i])`."""

    scale: float = 1e-3
    base: float = 0.0

    name: ClassVar[str] = "linear"

    def _weights(self) -> dict[str, Weight]:
        return {"theta_grad": uniform((self.tau,), self.base, self.scale)}

    def _step(self, theta: Theta, leaf: Leaf, count: Tensor) -> Stepped:
        grads = _pushed(leaf.state["grads"], leaf.grad)
        return grads @ theta["theta_grad"], {"grads": grads}


@dataclass(frozen=True)
class LinearDx(_History):
    """`Linear`, and a weighted sum of the parameter's last changes: `theta_dx[i] * (P[i+1] - P[i])`.

    As published, `P` starts at zero, so the first change is the whole first value, and `theta_dx`'s base is
    called `base_gram`.
    """

    scale_grad: float = 1e-3
    scale_dx: float = 1e-3
    base_grad: float = 0.0
    base_gram: float = 0.0

    name: ClassVar[str] = "linear_dx"
    _kept: ClassVar[tuple[str, ...]] = ("grads", "params")

    def _weights(self) -> dict[str, Weight]:
        return {
            "theta_grad": uniform((self.tau,), self.base_grad, self.scale_grad),
            "theta_dx": uniform((self.tau - 1,), self.base_gram, self.scale_dx),
        }

    def _step(self, theta: Theta, leaf: Leaf, count: Tensor) -> Stepped:
        grads, params = _pushed(leaf.state["grads"], leaf.grad), _pushed(leaf.state["params"], leaf.param)
        changes = params[..., 1:] - params[..., :-1]
        return grads @ theta["theta_grad"] + changes @ theta["theta_dx"], {"grads": grads, "params": params}


@dataclass(frozen=True)
class GradGram(_History):
    """`Linear`, with weights that also depend on the angles between a tensor's last gradients.

    Q = softmax over i of -cos(G[i], G[j]);    update = -sum((theta_grad + Q @ theta_gram)[i] * G[i])
    """

    scale_grad: float = 1e-3
    scale_gram: float = 1e-3
    base_grad: float = 0.0
    base_gram: float = 0.0

    name: ClassVar[str] = "gradgram"

    def _weights(self) -> dict[str, Weight]:
        return {
            "theta_grad": uniform((self.tau,), self.base_grad, self.scale_grad),
            "theta_gram": uniform((self.tau,), self.base_gram, self.scale_gram),
        }

    def _step(self, theta: Theta, leaf: Leaf, count: Tensor) -> Stepped:
        grads = _pushed(leaf.state["grads"], leaf.grad)
        flat = grads.reshape(-1, self.tau)
        gram = flat.T @ flat
        norms = safe_sqrt(gram.diagonal())
        attention = (-gram / (norms.unsqueeze(1) * norms + 1e-6)).softmax(0)
        return grads @ (theta["theta_grad"] + attention @ theta["theta_gram"]), {"grads": grads}
