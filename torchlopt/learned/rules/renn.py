"""renn's rules (Maheswaranathan et al. 2021).

Some weigh the last `tau` gradients, `G`, oldest first. Each vector of their weights starts uniformly distributed
from its `base` to `base + scale`.

The others keep a recurrent state in each element. Their matrices are (outputs, inputs), and their readouts start at
zero, so that an untrained rule does not move.
"""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from torchlopt._checks import check_count, check_finite
from torchlopt.learned.rule import Theta, Weight, constant, normal, uniform
from torchlopt.learned.rules.features import moderate
from torchlopt.learned.rules.layers import dense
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
    _is_entrywise: ClassVar[bool] = True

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
    _is_entrywise: ClassVar[bool] = True
    _kept: ClassVar[tuple[str, ...]] = ("grads", "params")

    def _weights(self) -> dict[str, Weight]:
        return {
            "theta_grad": uniform((self.tau,), self.base_grad, self.scale_grad),
            "theta_dx": uniform((self.tau - 1,), self.base_gram, self.scale_dx),
        }

    def _step(self, theta: Theta, leaf: Leaf, count: Tensor) -> Stepped:
        grads, params = _pushed(leaf.state["grads"], leaf.grad), _pushed(leaf.state["params"], moderate(leaf.param))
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


_MAX_UNITS = 1024
_GATES = {
    "vanilla": ("weights",),
    "ugrnn": ("update_gate", "cell_state"),
    "gru": ("update_gate", "reset_gate", "cell_state"),
    "lstm": ("forget_gate", "update_gate", "cell_state", "output_gate"),
}


def _readout(units: int) -> dict[str, Weight]:
    return {"readout/w": constant(0.0, (units, 1)), "readout/b": constant(0.0, (1,))}


def _in_each_element(state: Tensor, param: Tensor) -> State:
    return {"state": torch.zeros_like(param).unsqueeze(-1) + state}


@dataclass(frozen=True)
class CWRNN(TensorwiseRule):
    """A component-wise RNN: each element feeds its gradient to its own copy of one cell.

        state <- cell(input, state);    update = output_scale * readout(state)

    Args:
        cell: "gru", "lstm", "ugrnn" or "vanilla".
        num_units: The cell's size.
        input_scale: The input is the gradient ("raw"), a number times it, or `log(1 + |g|)` and its sign ("log1p").
        output_scale: Scales the update.
        gate_bias: Added to the update gate of "gru" and "ugrnn".
        forget_bias: Added to the forget gate of "lstm".
    """

    cell: str = "gru"
    num_units: int = 16
    input_scale: str | float = "raw"
    output_scale: float = 1e-3
    gate_bias: float = 0.0
    forget_bias: float = 1.0

    name: ClassVar[str] = "cwrnn"
    _is_entrywise: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.cell not in _GATES:
            raise ValueError(f"cell must be one of {tuple(_GATES)}, got {self.cell!r}.")
        if not isinstance(self.input_scale, str):
            check_finite("input_scale", self.input_scale)
        elif self.input_scale not in ("raw", "log1p"):
            raise ValueError(f"input_scale must be 'raw', 'log1p' or a number, got {self.input_scale!r}.")
        check_count("num_units", self.num_units, maximum=_MAX_UNITS)
        for setting in ("output_scale", "gate_bias", "forget_bias"):
            check_finite(setting, getattr(self, setting))

    def _weights(self) -> dict[str, Weight]:
        units, inputs = self.num_units, 2 if self.input_scale == "log1p" else 1
        state_size = 2 * units if self.cell == "lstm" else units
        weights = {"initial_state": constant(0.0, (state_size,))} | _readout(state_size)
        for gate in _GATES[self.cell]:
            weights[f"{gate}/A"] = normal((units, inputs), units**-0.5)
            weights[f"{gate}/W"] = normal((units, units), units**-0.5)
            weights[f"{gate}/b"] = constant(0.0, (units,))
        return weights

    def _init_tensor(self, theta: Theta, param: Tensor, marks: Marks) -> State:
        return _in_each_element(theta["initial_state"], param)

    def _step(self, theta: Theta, leaf: Leaf, count: Tensor) -> Stepped:
        g = leaf.grad.unsqueeze(-1)
        if self.input_scale == "log1p":
            x = torch.cat([g.abs().log1p(), g.sign()], -1)
        else:
            x = g if isinstance(self.input_scale, str) else self.input_scale * g
        state = self._next_state(theta, x, leaf.state["state"])
        return -self.output_scale * dense(theta, "readout", state).squeeze(-1), {"state": state}

    def _next_state(self, theta: Theta, x: Tensor, state: Tensor) -> Tensor:
        def gate(name: str, hidden: Tensor) -> Tensor:
            return x @ theta[f"{name}/A"].T + hidden @ theta[f"{name}/W"].T + theta[f"{name}/b"]

        if self.cell == "vanilla":
            return gate("weights", state).tanh()
        if self.cell == "lstm":
            hidden, cell = state.chunk(2, -1)
            written = gate("update_gate", hidden).sigmoid() * gate("cell_state", hidden).tanh()
            cell = (gate("forget_gate", hidden) + self.forget_bias).sigmoid() * cell + written
            return torch.cat([gate("output_gate", hidden).sigmoid() * cell.tanh(), cell], -1)
        kept = (gate("update_gate", state) + self.gate_bias).sigmoid()
        visible = gate("reset_gate", state).sigmoid() * state if self.cell == "gru" else state
        return kept * state + (1 - kept) * gate("cell_state", visible).tanh()


@dataclass(frozen=True)
class LDS(TensorwiseRule):
    """A linear dynamical system in each element.

        h <- h_star + rec_jac (h - h_star) + inp_jac (g - g_star);    update = readout(h)

    Args:
        num_units: The size of `h`.
        rec_scale: About the spectral radius that `rec_jac` starts with. Near 1 the state may grow without bound.
    """

    num_units: int = 8
    rec_scale: float = 0.5

    name: ClassVar[str] = "lds"
    _is_entrywise: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_count("num_units", self.num_units, maximum=_MAX_UNITS)
        check_finite("rec_scale", self.rec_scale)

    def _weights(self) -> dict[str, Weight]:
        units = self.num_units
        points = {"h_star": constant(0.0, (units,)), "g_star": constant(0.0, (1,)), "h_init": constant(0.0, (units,))}
        jacobians = {
            "rec_jac": normal((units, units), self.rec_scale * units**-0.5),
            "inp_jac": normal((units, 1), units**-0.5),
        }
        return points | jacobians | _readout(units)

    def _init_tensor(self, theta: Theta, param: Tensor, marks: Marks) -> State:
        return _in_each_element(theta["h_init"], param)

    def _step(self, theta: Theta, leaf: Leaf, count: Tensor) -> Stepped:
        driven = (leaf.grad.unsqueeze(-1) - theta["g_star"]) * theta["inp_jac"][:, 0]
        state = theta["h_star"] + (leaf.state["state"] - theta["h_star"]) @ theta["rec_jac"].T + driven
        return -dense(theta, "readout", state).squeeze(-1), {"state": state}
