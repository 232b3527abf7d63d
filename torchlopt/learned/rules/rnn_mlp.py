"""`RNNMLP`: an LSTM for each tensor and an MLP for each element, which send each other messages."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchlopt._checks import check_count, check_decay, check_finite
from torchlopt.learned.layout import axes_in_jax_order
from torchlopt.learned.rule import Theta, Weight, cast, normal
from torchlopt.learned.rules.features import (
    TIME_SCALES,
    constants,
    ema,
    log_clip,
    mean_and_variance,
    moderate,
    normaliser,
)
from torchlopt.learned.rules.layers import (
    check_lstm_size,
    check_network_size,
    dense,
    dense_weights,
    initial_lstm_state,
    lstm,
    lstm_weights,
    mlp_layers,
    mlp_weights,
    run_at_each_element,
)
from torchlopt.learned.tensorwise import Leaf, Marks, Run, State, Stepped, TensorwiseRule, stacked
from torchlopt.linalg import safe_sqrt

_LAYER_KEY = "ffmod_params/mlp/~/linear_{layer}/{leaf}"
_TO_MLP, _TO_ALL = "rnn_to_ff_params/rnn_to_ff", "rnn_to_in_params/rnn_to_in"


@dataclass(frozen=True)
class RNNMLP(TensorwiseRule):
    """The hierarchical rule of Metz et al. 2020 (`RNNMLPLOpt` in learned_optimization). It reads the loss.

    Args:
        hidden_size: Units in each of the MLP's hidden layers.
        hidden_layer: The number of those layers.
        lstm_hidden_size: The LSTM's size.
        from_mlp_size: The length of the message from a tensor's MLP to its LSTM.
        from_lstm_size: The length of the message that all LSTMs share.
        lstm_to_ff: The length of the message from a tensor's LSTM to its MLP.
        step_multiplier: Scales the step.
        magnitude_rate: Scales the output that sets the step's magnitude.
        decays: One momentum and one second moment is kept for each.
    """

    hidden_size: int = 32
    hidden_layer: int = 2
    lstm_hidden_size: int = 64
    from_mlp_size: int = 16
    from_lstm_size: int = 18
    lstm_to_ff: int = 17
    step_multiplier: float = 0.001
    magnitude_rate: float = 0.001
    decays: tuple[float, ...] = (0.5, 0.9, 0.99, 0.999, 0.9999)

    name: ClassVar[str] = "rnn_mlp"
    needs_loss: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_network_size(self.hidden_size, self.hidden_layer)
        for setting in ("lstm_hidden_size", "from_mlp_size", "from_lstm_size", "lstm_to_ff"):
            check_lstm_size(setting, getattr(self, setting))
        check_finite("step_multiplier", self.step_multiplier)
        check_finite("magnitude_rate", self.magnitude_rate)
        object.__setattr__(self, "decays", tuple(self.decays))
        check_count("The number of decays", len(self.decays), maximum=64)
        for decay in self.decays:
            check_decay("Each of decays", decay)

    def _weights(self) -> dict[str, Weight]:
        size, mlp_inputs = self.lstm_hidden_size, 3 + 4 * len(self.decays) + len(TIME_SCALES) + 3 + self.lstm_to_ff
        return {
            **lstm_weights(self.from_lstm_size + self.from_mlp_size + 18, size),
            **dense_weights(_TO_MLP, size, self.lstm_to_ff),
            **dense_weights(_TO_ALL, size, self.from_lstm_size),
            **mlp_weights(_LAYER_KEY, [mlp_inputs, *[self.hidden_size] * self.hidden_layer, 2 + self.from_mlp_size]),
            "initial_from_lstm": normal((self.from_lstm_size,), self.from_lstm_size**-0.5),
            "initial_from_mlp": normal((self.from_mlp_size,), self.from_mlp_size**-0.5),
        }

    def _init_tensor(self, theta: Theta, param: Tensor, marks: Marks) -> State:
        lengths = [*(param.shape[axis] for axis in axes_in_jax_order(param.ndim, marks.jax_layout)), 1, 1, 1, 1]
        shape = [1 if param.ndim == 0 else -1, *(math.log(max(length, 1)) - 1 for length in lengths[:4])]
        return {
            **{name: torch.stack([torch.zeros_like(param)] * len(self.decays)) for name in ("momentum", "rms")},
            "shape": torch.tensor(shape, dtype=param.dtype, device=param.device),
            "lstm": initial_lstm_state(theta),
            "from_mlp": theta["initial_from_mlp"].clone(),
        }

    def _init_model(self, theta: Theta, num_steps: Any) -> State:
        message = theta["initial_from_lstm"].clone()
        return {"from_lstm": message, "loss_moments": message.new_zeros(2), "grad_scale": message.new_full((), 0.01)}

    def _steps(self, theta: Theta, leaves: list[Leaf], run: Run) -> tuple[list[Stepped], State]:
        step_number = (run.steps_taken + 1).to(run.loss.dtype)
        loss_scores, loss_moments = _standardised(run.loss, run.state["loss_moments"], step_number)
        limit = 10 * run.state["grad_scale"] / (1 - 0.99**step_number)
        leaves = [self._accumulated(leaf, limit.to(leaf.grad)) for leaf in leaves]
        mean_square = stacked([leaf.grad.square().mean() for leaf in leaves], run.loss).mean()
        grad_scale = 0.99 * run.state["grad_scale"] + 0.01 * (1e-8 + mean_square).sqrt()

        inputs = stacked([_lstm_inputs(leaf, run.state["from_lstm"], loss_scores) for leaf in leaves], run.loss)
        outputs, lstm_states = lstm(theta, inputs, stacked([leaf.state["lstm"] for leaf in leaves], run.loss))
        time = torch.sin(run.steps_taken / (math.pi * constants(TIME_SCALES, run.loss)))
        context = torch.cat([time, torch.full_like(time[:1], math.log(len(leaves)) - 1)])
        stepped = []
        for leaf, message, state in zip(leaves, dense(theta, _TO_MLP, outputs), lstm_states, strict=True):
            step, from_mlp = self._run_mlp(
                cast(theta, leaf.param), leaf, context.to(leaf.param), message.to(leaf.param)
            )
            stepped.append((step, leaf.state | {"lstm": state.to(step), "from_mlp": from_mlp}))
        from_lstm = dense(theta, _TO_ALL, outputs).mean(0)
        return stepped, {"from_lstm": from_lstm, "loss_moments": loss_moments, "grad_scale": grad_scale}

    def _accumulated(self, leaf: Leaf, limit: Tensor) -> Leaf:
        g = torch.minimum(torch.maximum(leaf.grad, -limit), limit)
        decays = constants(self.decays, g)
        moments = {
            "momentum": ema(leaf.state["momentum"], g, decays),
            "rms": ema(leaf.state["rms"], g.square(), decays),
        }
        return Leaf(g, moderate(leaf.param), leaf.state | moments)

    def _run_mlp(self, theta: Theta, leaf: Leaf, context: Tensor, message: Tensor) -> tuple[Tensor, Tensor]:
        p, m, v = leaf.param, leaf.state["momentum"], leaf.state["rms"]
        r = (v + 1e-6).rsqrt()
        inputs = [torch.stack([leaf.grad, p, (p.abs() + 1e-8).log()]), m, v, m * r, r]
        scales = torch.cat([normaliser(block, 1e-5) for block in inputs])
        sizes = torch.stack([(_norm(p) + 1e-8).log(), torch.full_like(context[0], math.log(p.numel()))])
        (matrix, bias), *rest = mlp_layers(theta, _LAYER_KEY, self.hidden_layer + 1)
        first = (
            scales.unsqueeze(1) * matrix[: len(scales)],
            bias + torch.cat([context, sizes, message]) @ matrix[len(scales) :],
        )
        outputs = run_at_each_element([first, *rest], inputs, p.shape)
        step = self.step_multiplier * outputs[0] * torch.exp(self.magnitude_rate * outputs[1])
        return step, outputs[2:].reshape(self.from_mlp_size, -1).mean(1)


def _norm(x: Tensor) -> Tensor:
    return safe_sqrt(x.square().sum())


def _standardised(loss: Tensor, moments: Tensor, step_number: Tensor) -> tuple[Tensor, Tensor]:
    """The scores of the loss and of 0, which stands in for the original's validation loss; and the moments."""
    mean = 0.9 * moments[0] + 0.1 * loss
    variance = 0.9 * moments[1] + 0.1 * (mean - loss).square()
    debias = 1 / (1 - 0.9**step_number + 1e-8)
    scores = (torch.stack([loss, torch.zeros_like(loss)]) - debias * mean) / (debias * variance + 1e-8).sqrt()
    return scores.clamp(-5, 5), torch.stack([mean, variance])


def _lstm_inputs(leaf: Leaf, from_lstm: Tensor, loss_scores: Tensor) -> Tensor:
    state = leaf.state
    means, variances = torch.stack([mean_and_variance(x) for x in (state["momentum"], state["rms"], leaf.param)], 1)
    log_norms = log_clip(torch.stack([_norm(leaf.grad), _norm(leaf.param)]))
    signed_logs = torch.stack([log_clip(means), means.sign()], 1).flatten()
    own = [log_norms[:1], state["shape"][:1], signed_logs, log_norms[1:], state["shape"][1:]]
    return torch.cat([from_lstm.to(means), state["from_mlp"], *own, loss_scores.to(means), log_clip(variances)])
