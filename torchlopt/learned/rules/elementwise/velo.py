"""`VeLO` and `Celo`: an LSTM reads the course of the run, and steers a tiny MLP."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchlopt._checks import check_count, check_finite
from torchlopt.learned.kernels.interface import Backend, Kernel
from torchlopt.learned.rule import Theta, Weight, constant, truncated_normal
from torchlopt.learned.rules.elementwise.base import PerElementRule
from torchlopt.learned.rules.elementwise.celo_kernel import CeloKernel
from torchlopt.learned.rules.elementwise.controller import ControllerInput, ControllerOutput
from torchlopt.learned.rules.features import Features, Kind, constants, log_clip
from torchlopt.learned.rules.layers import (
    NetworkShape,
    check_lstm_size,
    check_network_size,
    dense,
    dense_weights,
    initial_lstm_state,
    lstm,
    lstm_weights,
    mlp_layers,
    pack,
)
from torchlopt.learned.tensorwise import Marks, State

# The blocks of the first layer, as the weight files number them.
BLOCK_ORDER = ("g", "clip g", "p", "m", "v", "m*r", "r", "g*F", "g*r", "R", "C", "rsqrt R", "rsqrt C", "M")
STACK = "ff_mod_stack/~/"
_MILESTONES = (0.03, 0.1, 0.2, 0.4, 0.6, 0.8, 0.9, 1.0, 1.1)
_DECAYS = (0.9, 0.99, 0.999, 0.999, 0.9, 0.99, 0.999)
_MAX_STORED_WEIGHTS = 2**26


def packed_network(features: Features, blocks: list[Tensor], bias: Tensor, rest: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Pack an MLP as these rules store it: the first matrix in blocks, and a third output that nothing reads."""
    *middle, (matrix, last_bias) = rest
    first = features.in_our_order(torch.cat(blocks, -2), BLOCK_ORDER)
    return pack([(first, bias), *middle, (matrix[..., :2], last_bias[..., :2])])


@dataclass(frozen=True)
class _Steered(PerElementRule):
    lstm_hidden_size: int = 128
    param_inits: int = 64
    ff_hidden_size: int = 4
    ff_hidden_layers: int = 2
    exp_mult: float = 0.001
    step_mult: float = 0.001
    use_bugged_loss_features: bool = False
    use_bugged_next_lstm_state: bool = False

    needs_loss: ClassVar[bool] = True
    needs_num_steps: ClassVar[bool] = True
    _features: ClassVar[Features] = Features(Kind.VELO, grad_clip=1000.0)
    _controller_inputs: ClassVar[int]

    def __post_init__(self) -> None:
        check_lstm_size("lstm_hidden_size", self.lstm_hidden_size)
        check_network_size(self.ff_hidden_size, self.ff_hidden_layers, prefix="ff_")
        most = min(4096, _MAX_STORED_WEIGHTS // self._network_shape.packed_size(self._features.count))
        check_count("param_inits", self.param_inits, maximum=most)
        check_finite("exp_mult", self.exp_mult)
        check_finite("step_mult", self.step_mult)

    @property
    def frozen(self) -> tuple[str, ...]:
        """The layer that the published files hold and the rule never reads."""
        return ("rnn_params/linear/*",)

    @property
    def _network_shape(self) -> NetworkShape:
        return NetworkShape(self.ff_hidden_size, self.ff_hidden_layers, self.exp_mult)

    def _weights(self) -> dict[str, Weight]:
        size, stored, width = self.lstm_hidden_size, self.param_inits, self.ff_hidden_size
        weights = lstm_weights(size, size)
        for name in ("linear", "linear_1", "linear_2"):
            weights |= dense_weights(f"rnn_params/{name}", self._controller_inputs, size)
        weights |= dense_weights("rnn_params/rnn_to_controls", size, stored) | dense_weights(
            "rnn_params/step_size", size, 1
        )
        for number, block in enumerate(BLOCK_ORDER):
            weights[f"{STACK}w0__{number}"] = truncated_normal((stored, self._features.widths[block], width), 30)
        for layer, outputs in enumerate([*[width] * self.ff_hidden_layers, 3]):
            if layer:
                weights[f"{STACK}w{layer}"] = truncated_normal((stored, width, outputs), width)
            weights[f"{STACK}b{layer}"] = constant(0.0, (stored, outputs))
        return weights

    def _init_model(self, theta: Theta, num_steps: Any) -> State:
        like = theta["rnn_params/step_size/b"]
        horizon = torch.as_tensor(num_steps, device=like.device).to(like.dtype)
        return {
            "num_steps": horizon,
            "loss_mean": like.new_zeros(10),
            "loss_low": like.new_full((10,), 999_999_999_999.0),
        }

    def _prepare(self, theta: Theta) -> Theta:
        blocks, bias = [theta[f"{STACK}w0__{number}"] for number in range(len(BLOCK_ORDER))], theta[f"{STACK}b0"]
        rest = mlp_layers(theta, STACK + "{leaf}{layer}", self.ff_hidden_layers + 1, first=1)
        vectors = {"decays": _DECAYS, "milestones": _MILESTONES, "ninths": [j / 9 for j in range(10)]}
        return {
            **{key: value for key, value in theta.items() if not key.startswith(STACK)},
            **{key: constants(values, bias) for key, values in vectors.items()},
            "stored": packed_network(self._features, blocks, bias, rest),
        }

    def _course(self, prepared: Theta, seen: ControllerInput) -> tuple[Tensor, State]:
        """Nine features of progress and nine of the loss, and the loss's next averages."""
        count, model, loss = seen.steps_taken, seen.model, seen.loss
        progress = torch.tanh(10 * (count / model["num_steps"] - prepared["milestones"]))
        longest = 0.0 if self.use_bugged_loss_features else model["num_steps"].log() - math.log(10)
        rates = -0.1 * torch.exp(-longest * prepared["ninths"])
        filled = -torch.expm1((count + 1) * rates)
        top = torch.where(count == 0, loss, (model["loss_mean"] / filled).amax())
        # The published cap would hold every later loss at 0 after a first loss of 0.
        capped = torch.where(top == 0, loss, torch.minimum(loss, 2 * top.abs()))
        mean = model["loss_mean"] - torch.expm1(rates) * (capped - model["loss_mean"])
        level = mean / filled
        low = torch.minimum(model["loss_low"], level)
        trend = ((level[:-1] - low[:-1]) / (level[1:] - low[:-1]).clamp_min(1e-8) - 1).clamp(-1, 1)
        return torch.cat([progress, torch.where(count < 2, 0, trend)]), {"loss_mean": mean, "loss_low": low}

    def _think(self, prepared: Theta, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The LSTM's outputs and next states, with one row for each row of `x`."""
        if self.use_bugged_next_lstm_state:
            state = initial_lstm_state(prepared).expand_as(state)
        pooled = dense(prepared, "rnn_params/linear_1", x).relu().amax(0)
        return lstm(prepared, dense(prepared, "rnn_params/linear_2", x) + pooled, state)

    def _step_scale(self, seen: ControllerInput) -> Tensor:
        return self.step_mult * (seen.statistics["param_mean_square"] + 1e-9).sqrt()


@dataclass(frozen=True)
class VeLO(_Steered):
    """VeLO (Metz et al. 2022; `HyperV2` in learned_optimization). It needs the loss and `num_steps`.

    For each tensor an LSTM mixes `param_inits` stored MLPs into one, and sets its gain. The step is
    proportional to the tensor's RMS. The published size is `lstm_hidden_size=512, param_inits=256`.

    Args:
        lstm_hidden_size: The LSTM's size.
        param_inits: The number of stored MLPs.
        ff_hidden_size: Units in each of their hidden layers.
        ff_hidden_layers: The number of those layers.
        exp_mult: Scales the output that sets the step's magnitude.
        step_mult: Scales the step.
        use_bugged_loss_features: For early checkpoints: average the loss as if `num_steps` were 10.
        use_bugged_next_lstm_state: For early checkpoints: restart the LSTM at every step.
        ff_mult: Scales the mixed weights.
    """

    ff_mult: float = 100.0

    name: ClassVar[str] = "velo"
    _controller_inputs: ClassVar[int] = 30
    _reads: ClassVar[tuple[str, ...]] = ("param_mean_square", "previous_moments")
    _controller_keys: ClassVar[tuple[str, ...]] = ("lstm", "long_axes")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_finite("ff_mult", self.ff_mult)

    def _init_tensor(self, theta: Theta, param: Tensor, marks: Marks) -> State:
        long_axes = torch.arange(5, device=param.device) == sum(length > 1 for length in param.shape)
        return super()._init_tensor(theta, param, marks) | {
            "lstm": initial_lstm_state(theta),
            "long_axes": long_axes.to(param.dtype),
        }

    def _steer(self, prepared: Theta, seen: ControllerInput) -> ControllerOutput:
        course, model = self._course(prepared, seen)
        scale = seen.statistics["param_mean_square"].clamp_min(1e-9).rsqrt().unsqueeze(1)
        means, variances = seen.statistics["previous_moments"].unbind(1)
        means, variances = scale * means, scale.square() * variances
        # As published, the second moment's spread is taken about each momentum's mean.
        spreads = torch.cat(
            [means[:, 3:], variances[:, :3], variances[:, 3:] + (means[:, 3:] - means[:, :3]).square()], 1
        )
        logs = 0.5 * log_clip(10 * spreads)
        x = torch.cat([course.expand(len(logs), -1), logs[:, :1], seen.controller["long_axes"], logs[:, 1:]], 1)
        outputs, states = self._think(prepared, x, seen.controller["lstm"])
        networks = (
            self.ff_mult
            / self.param_inits
            * dense(prepared, "rnn_params/rnn_to_controls", outputs)
            @ prepared["stored"]
        )
        gains = dense(prepared, "rnn_params/step_size", outputs)[:, 0] * self._step_scale(seen)
        return ControllerOutput(networks, gains, model, {"lstm": states})


@dataclass(frozen=True)
class Celo(_Steered):
    """Celo (Moudgil et al. 2025). It needs the loss and `num_steps`.

    As `VeLO`, but one LSTM, which sees only the progress and the loss, schedules all tensors alike. The
    defaults are the published size, and the arguments are `VeLO`'s, with this in place of `ff_mult`:

    Args:
        train_phase: 1 meta-trains the MLP alone, with a gain of 1. 2 freezes it, and trains the LSTM.
    """

    lstm_hidden_size: int = 64
    param_inits: int = 1
    train_phase: int = 2

    name: ClassVar[str] = "celo"
    _controller_inputs: ClassVar[int] = 18
    _reads: ClassVar[tuple[str, ...]] = ("param_mean_square",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("train_phase", self.train_phase, maximum=2)

    @property
    def frozen(self) -> tuple[str, ...]:
        """The half that this phase does not train."""
        return ("rnn_params/*", "lstm_init_state/*") if self.train_phase == 1 else (*super().frozen, f"{STACK}*")

    def _init_model(self, theta: Theta, num_steps: Any) -> State:
        return super()._init_model(theta, num_steps) | {"lstm": initial_lstm_state(theta)}

    def _kernel(self, backend: Backend) -> type[Kernel] | None:
        is_published = self.param_inits == 1 and self.train_phase == 2 and not self.use_bugged_next_lstm_state
        return CeloKernel.on(backend) if is_published else super()._kernel(backend)

    def _steer(self, prepared: Theta, seen: ControllerInput) -> ControllerOutput:
        course, model = self._course(prepared, seen)
        output, state = self._think(prepared, course.unsqueeze(0), seen.model["lstm"].unsqueeze(0))
        networks, gains = prepared["stored"], self._step_scale(seen)
        if self.param_inits > 1:
            networks = dense(prepared, "rnn_params/rnn_to_controls", output).softmax(1) @ networks / self.param_inits
        if self.train_phase == 2:
            gains = 0.1 * dense(prepared, "rnn_params/step_size", output)[0].exp() * gains
        return ControllerOutput(networks, gains, model | {"lstm": state[0]}, {})
