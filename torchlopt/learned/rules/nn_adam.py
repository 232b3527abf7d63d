"""`NNAdam`: an LSTM steers each tensor's Adam."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from torchlopt._checks import check_decay, check_finite, check_positive
from torchlopt.learned.rule import Theta, Weight, constant
from torchlopt.learned.rules.features import log_clip, mean_and_variance, moderate
from torchlopt.learned.rules.layers import check_lstm_size, dense, initial_lstm_state, lstm, lstm_weights
from torchlopt.learned.tensorwise import Leaf, Marks, Run, State, Stepped, TensorwiseRule, stacked

_CONTROLS = "rnn_to_controls_params/rnn_to_controls"
# A code is a tenth of the logarithm of lr, 1 - beta1, 1 - beta2 or eps. These are the logarithms' limits.
_CODES = {
    "per_layer_lr": (math.log(1e-8), math.log(1e3)),
    "per_layer_beta1": (-10.0, 0.0),
    "per_layer_beta2": (-10.0, 0.0),
    "per_layer_epsilon": (math.log(1e-11), math.log(1e4)),
}


@dataclass(frozen=True)
class NNAdam(TensorwiseRule):
    """Adam without bias correction, whose four hyperparameters an LSTM moves, for each tensor, at each step.

    Args:
        lstm_hidden_size: The LSTM's size.
        output_scale: Scales the moves.
        decay_strength: Share of the way back to the learned starting values taken at each step.
        initial_learning_rate: With the next three, where the starting values begin.
        initial_beta1: See above.
        initial_beta2: See above.
        initial_epsilon: See above.
    """

    lstm_hidden_size: int = 32
    output_scale: float = 0.01
    decay_strength: float = 0.0
    initial_learning_rate: float = 1e-4
    initial_beta1: float = 0.9
    initial_beta2: float = 0.999
    initial_epsilon: float = 1e-8

    name: ClassVar[str] = "nn_adam"

    def __post_init__(self) -> None:
        check_lstm_size("lstm_hidden_size", self.lstm_hidden_size)
        for check, settings in (
            (check_finite, ("output_scale", "decay_strength")),
            (check_positive, ("initial_learning_rate", "initial_epsilon")),
            (check_decay, ("initial_beta1", "initial_beta2")),
        ):
            for setting in settings:
                check(setting, getattr(self, setting))

    def _weights(self) -> dict[str, Weight]:
        values = self.initial_learning_rate, 1 - self.initial_beta1, 1 - self.initial_beta2, self.initial_epsilon
        codes = {key: constant(0.1 * math.log(value)) for key, value in zip(_CODES, values, strict=True)}
        controls = {f"{_CONTROLS}/w": constant(0.0, (self.lstm_hidden_size, 4)), f"{_CONTROLS}/b": constant(0.0, (4,))}
        return lstm_weights(19, self.lstm_hidden_size) | controls | codes

    def _init_tensor(self, theta: Theta, param: Tensor, marks: Marks) -> State:
        moments = {"mu": torch.zeros_like(param), "nu": torch.zeros_like(param)}
        return moments | {"codes": _starting_codes(theta), "lstm": initial_lstm_state(theta)}

    def _steps(self, theta: Theta, leaves: list[Leaf], run: Run) -> tuple[list[Stepped], State]:
        codes, lstm_states = (stacked([leaf.state[key] for leaf in leaves], run.loss) for key in ("codes", "lstm"))
        values = (10 * _clamped(codes)).exp()
        steps, moments, statistics = zip(*map(_adam, leaves, values), strict=True)
        outputs, lstm_states = lstm(theta, _lstm_inputs(codes, stacked(list(statistics), run.loss)), lstm_states)
        codes = codes + self.output_scale * dense(theta, _CONTROLS, outputs)
        codes = _clamped(codes - self.decay_strength * (codes - _starting_codes(theta)))
        return [
            (step, own | {"codes": code.to(step), "lstm": state.to(step)})
            for step, own, code, state in zip(steps, moments, codes, lstm_states, strict=True)
        ], {}


def _starting_codes(theta: Theta) -> Tensor:
    return torch.stack([theta[key] for key in _CODES])


def _clamped(codes: Tensor) -> Tensor:
    columns = zip(codes.unbind(-1), _CODES.values(), strict=True)
    return torch.stack([code.clamp(0.1 * low, 0.1 * high) for code, (low, high) in columns], -1)


def _adam(leaf: Leaf, values: Tensor) -> tuple[Tensor, State, Tensor]:
    """The step, the moments, and the statistics that the LSTM reads."""
    lr, rate1, rate2, eps = values.to(leaf.grad)
    g = leaf.grad.clamp(-1000, 1000)
    mu = leaf.state["mu"] + rate1 * (g - leaf.state["mu"])
    nu = leaf.state["nu"] + rate2 * (g.square() - leaf.state["nu"])
    flags = [torch.full_like(lr, 1 if g.ndim == rank else -1) for rank in (1, 0)]
    measured = g, mu, moderate(leaf.param), nu
    statistics = torch.cat([*map(mean_and_variance, measured), torch.stack([g.abs().mean(), *flags])])
    return lr * (1 + eps) * mu / (eps + (nu + 1e-10).sqrt()), {"mu": mu, "nu": nu}, statistics


def _lstm_inputs(codes: Tensor, statistics: Tensor) -> Tensor:
    codes, means, variances = 0.2 * codes.clamp(-5, 5), statistics[:, 0:8:2], statistics[:, 1:8:2]
    signed_logs = torch.stack([0.5 * log_clip(means), means.sign()], -1).flatten(1)
    of_gradient = [signed_logs[:, :2], 0.5 * log_clip(statistics[:, 8:9])]
    return torch.cat(
        [codes[:, 1:], statistics[:, 9:], codes[:, :1], *of_gradient, signed_logs[:, 2:], 0.5 * log_clip(variances)], 1
    )
