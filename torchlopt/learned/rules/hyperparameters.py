"""Hand-made rules whose few hyperparameters are learned."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from torchlopt._checks import check_count, check_decay, check_finite, check_positive
from torchlopt.learned.rule import Theta, Weight, constant
from torchlopt.learned.rules.features import moderate
from torchlopt.learned.tensorwise import Leaf, Marks, State, Stepped, TensorwiseRule


def _log(name: str, value: float) -> Weight:
    check_positive(name, value)
    return constant(math.log(value))


def _log_complement(name: str, decay: float) -> Weight:
    check_decay(name, decay)
    return constant(math.log(1 - decay))


class _FewWeights(TensorwiseRule):
    _is_entrywise: ClassVar[bool] = True

    def __post_init__(self) -> None:
        # Declaring the weights checks their initial values.
        self._weights()


@dataclass(frozen=True)
class LearnableSGD(_FewWeights):
    """`update = -exp(log_lr) * g`."""

    initial_lr: float = 0.01

    name: ClassVar[str] = "learnable_sgd"

    def _weights(self) -> dict[str, Weight]:
        return {"log_lr": _log("initial_lr", self.initial_lr)}

    def _step(self, theta: Theta, leaf: Leaf, count: Tensor) -> Stepped:
        return theta["log_lr"].exp() * leaf.grad, {}


@dataclass(frozen=True)
class LearnableSGDWD(_FewWeights):
    """`update = -exp(log_lr) * g - exp(log_wd) * p`. The decay is not multiplied by the learning rate."""

    initial_lr: float = 1e-3
    initial_weight_decay: float = 1e-2

    name: ClassVar[str] = "sgd_wd"

    def _weights(self) -> dict[str, Weight]:
        return {
            "log_lr": _log("initial_lr", self.initial_lr),
            "log_wd": _log("initial_weight_decay", self.initial_weight_decay),
        }

    def _step(self, theta: Theta, leaf: Leaf, count: Tensor) -> Stepped:
        return theta["log_lr"].exp() * leaf.grad + theta["log_wd"].exp() * moderate(leaf.param), {}


class _HeavyBall(_FewWeights):
    def _init_tensor(self, theta: Theta, param: Tensor, marks: Marks) -> State:
        return {"velocity": torch.zeros_like(param)}

    @staticmethod
    def _roll(leaf: Leaf, lr: Tensor, momentum: Tensor) -> Stepped:
        velocity = momentum * leaf.state["velocity"] + leaf.grad
        return lr * velocity, {"velocity": velocity}


@dataclass(frozen=True)
class LearnableSGDM(_HeavyBall):
    """SGD with momentum, where `lr = exp(log_lr)` and `momentum = 1 - exp(one_minus_momentum)`."""

    initial_lr: float = 0.01
    initial_momentum: float = 0.9

    name: ClassVar[str] = "learnable_sgdm"

    def _weights(self) -> dict[str, Weight]:
        momentum = _log_complement("initial_momentum", self.initial_momentum)
        return {"log_lr": _log("initial_lr", self.initial_lr), "one_minus_momentum": momentum}

    def _step(self, theta: Theta, leaf: Leaf, count: Tensor) -> Stepped:
        return self._roll(leaf, theta["log_lr"].exp(), 1 - theta["one_minus_momentum"].exp())


@dataclass(frozen=True)
class Momentum(_HeavyBall):
    """renn's SGD with momentum, whose weights `learning_rate` and `mass` are not logarithms."""

    initial_lr: float = 1e-3
    initial_mass: float = 0.8

    name: ClassVar[str] = "momentum"

    def _weights(self) -> dict[str, Weight]:
        check_finite("initial_lr", self.initial_lr)
        check_decay("initial_mass", self.initial_mass)
        return {"learning_rate": constant(self.initial_lr), "mass": constant(self.initial_mass)}

    def _step(self, theta: Theta, leaf: Leaf, count: Tensor) -> Stepped:
        return self._roll(leaf, theta["learning_rate"], theta["mass"])


@dataclass(frozen=True)
class AggMo(_FewWeights):
    """Aggregated momentum (Lucas et al. 2019), with `num_terms` velocities that start at `v0`.

    v[k] <- betas[k] * v[k] - alphas[k] * g;    update = sum(v)
    """

    num_terms: int = 3

    name: ClassVar[str] = "aggmo"

    def _weights(self) -> dict[str, Weight]:
        check_count("num_terms", self.num_terms, maximum=1024)
        shape, betas = (self.num_terms,), [1 - 0.1**k for k in range(self.num_terms)]
        return {
            "v0": constant(0.0, shape),
            "alphas": constant(1e-3 / self.num_terms, shape),
            "betas": constant(betas, shape),
        }

    def _init_tensor(self, theta: Theta, param: Tensor, marks: Marks) -> State:
        return {"velocities": torch.zeros_like(param).unsqueeze(-1) + theta["v0"]}

    def _step(self, theta: Theta, leaf: Leaf, count: Tensor) -> Stepped:
        velocities = theta["betas"] * leaf.state["velocities"] - theta["alphas"] * leaf.grad.unsqueeze(-1)
        return -velocities.sum(-1), {"velocities": velocities}


@dataclass(frozen=True)
class LearnableAdam(_FewWeights):
    """Adam with all four hyperparameters learned as logarithms, and a fixed 1e-8 under the root."""

    initial_lr: float = 1e-3
    initial_beta1: float = 0.9
    initial_beta2: float = 0.999
    initial_epsilon: float = 1e-8

    name: ClassVar[str] = "learnable_adam"

    def _weights(self) -> dict[str, Weight]:
        return {
            "log_lr": _log("initial_lr", self.initial_lr),
            "one_minus_beta1": _log_complement("initial_beta1", self.initial_beta1),
            "one_minus_beta2": _log_complement("initial_beta2", self.initial_beta2),
            "log_epsilon": _log("initial_epsilon", self.initial_epsilon),
        }

    def _init_tensor(self, theta: Theta, param: Tensor, marks: Marks) -> State:
        # The shares of the averages that data fills: 1 - beta**steps, for this tensor's own steps.
        return {"mu": torch.zeros_like(param), "nu": torch.zeros_like(param), "seen": theta["log_lr"].new_zeros(2)}

    def _step(self, theta: Theta, leaf: Leaf, count: Tensor) -> Stepped:
        rates = torch.stack([theta["one_minus_beta1"], theta["one_minus_beta2"]]).exp()
        mu = leaf.state["mu"] + rates[0] * (leaf.grad - leaf.state["mu"])
        nu = leaf.state["nu"] + rates[1] * (leaf.grad.square() - leaf.state["nu"])
        seen = leaf.state["seen"] + rates * (1 - leaf.state["seen"])
        step = theta["log_lr"].exp() / seen[0] * mu / ((nu / seen[1] + 1e-8).sqrt() + theta["log_epsilon"].exp())
        return step, {"mu": mu, "nu": nu, "seen": seen}
