"""`MLP` and `AdafacMLP`: one network for all tensors, which also reads the step count."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from torchlopt._checks import check_decay, check_finite
from torchlopt.learned.rule import Theta, Weight, constant
from torchlopt.learned.rules.elementwise.base import PerElementRule
from torchlopt.learned.rules.elementwise.controller import ControllerInput, ControllerOutput
from torchlopt.learned.rules.features import TIME_SCALES, Features, Kind, constants
from torchlopt.learned.rules.layers import NetworkShape, check_network_size, mlp_layers, mlp_weights, pack


@dataclass(frozen=True)
class _TimedMLP(PerElementRule):
    hidden_size: int = 32
    hidden_layers: int = 2
    exp_mult: float = 0.001
    step_mult: float = 0.001

    _layer_key: ClassVar[str]
    _stored_order: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        check_network_size(self.hidden_size, self.hidden_layers)
        check_finite("exp_mult", self.exp_mult)
        check_finite("step_mult", self.step_mult)

    @abstractmethod
    def _decays(self, theta: Theta, like: Tensor) -> Tensor: ...

    @property
    def _network_shape(self) -> NetworkShape:
        return NetworkShape(self.hidden_size, self.hidden_layers, self.exp_mult)

    def _weights(self) -> dict[str, Weight]:
        return mlp_weights(self._layer_key, self._network_shape.sizes(self._features.count + len(TIME_SCALES)))

    def _prepare(self, theta: Theta) -> Theta:
        (first, bias), *rest = mlp_layers(theta, self._layer_key, self.hidden_layers + 1)
        of_inputs, of_time = first.split([self._features.count, len(TIME_SCALES)])
        return {
            "network": pack([(self._features.in_our_order(of_inputs, self._stored_order), bias), *rest]),
            "time_weights": of_time,
            "time_scales": constants(TIME_SCALES, bias),
            "gains": torch.full((1,), self.step_mult, dtype=bias.dtype, device=bias.device),
            "decays": self._decays(theta, bias),
        }

    def _steer(self, prepared: Theta, seen: ControllerInput) -> ControllerOutput:
        # Time is the same at every element, so it joins the first layer's bias.
        shift = torch.tanh(seen.steps_taken / prepared["time_scales"] - 1) @ prepared["time_weights"]
        network, before = prepared["network"], self._features.count * self.hidden_size
        network = network + torch.nn.functional.pad(shift, (before, len(network) - before - self.hidden_size))
        return ControllerOutput(network.unsqueeze(0), prepared["gains"], {}, {})


@dataclass(frozen=True)
class MLP(_TimedMLP):
    """The rule of Metz et al. 2019 (`MLPLOpt` in learned_optimization).

        (d, a) = MLP(gradient, parameter, six momenta, time)
        update = -step_mult * d * exp(exp_mult * a)

    Each input but time is normalised to a mean square of 1 over its tensor.

    Args:
        hidden_size: Units in each hidden layer, up to 1,024.
        hidden_layers: The number of hidden layers, up to 16.
        exp_mult: Scales the output that sets the step's magnitude.
        step_mult: Scales the step.
    """

    name: ClassVar[str] = "mlp"
    _features: ClassVar[Features] = Features(Kind.MOMENTA)
    _layer_key: ClassVar[str] = "mlp/~/linear_{layer}/{leaf}"
    _stored_order: ClassVar[tuple[str, ...]] = ("g", "p", "m")

    def _decays(self, theta: Theta, like: Tensor) -> Tensor:
        return constants([0.1, 0.5, 0.9, 0.99, 0.999, 0.9999, 0.0], like)


@dataclass(frozen=True)
class AdafacMLP(_TimedMLP):
    """The rule of Metz et al. 2022 (`AdafacMLPLOpt` in learned_optimization).

    As `MLP`, but with 28 inputs made from three momenta, a second moment and three of Adafactor's
    factored second moments. Their decays are learned:

        decay = 1 - (1 - initial decay) * exp(10 * offset)

    Args:
        hidden_size: Units in each hidden layer, up to 1,024.
        hidden_layers: The number of hidden layers, up to 16.
        exp_mult: Scales the output that sets the step's magnitude.
        step_mult: Scales the step.
        initial_momentum_decays: Three decays.
        initial_rms_decays: One decay.
        initial_adafactor_decays: Three decays.
    """

    hidden_size: int = 4
    initial_momentum_decays: tuple[float, ...] = (0.9, 0.99, 0.999)
    initial_rms_decays: tuple[float, ...] = (0.999,)
    initial_adafactor_decays: tuple[float, ...] = (0.9, 0.99, 0.999)

    name: ClassVar[str] = "adafac_mlp"
    _features: ClassVar[Features] = Features(Kind.ADAFACTOR)
    _layer_key: ClassVar[str] = "nn/~/{leaf}{layer}"
    _stored_order: ClassVar[tuple[str, ...]] = (
        *("g", "p", "m", "v", "m*r", "r", "g*F"),
        *("R", "C", "rsqrt R", "rsqrt C", "M"),
    )
    _offsets: ClassVar[dict[str, int]] = {"momentum_decays": 3, "rms_decays": 1, "adafactor_decays": 3}

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, count in self._offsets.items():
            setting = f"initial_{key}"
            decays = getattr(self, setting)
            if not hasattr(decays, "__len__") or len(decays) != count:
                raise ValueError(f"{setting} must be a list of {count}, got {decays!r}.")
            for decay in decays:
                check_decay(setting, decay)
            object.__setattr__(self, setting, tuple(decays))

    def _weights(self) -> dict[str, Weight]:
        return super()._weights() | {key: constant(0.0, (count,)) for key, count in self._offsets.items()}

    def _decays(self, theta: Theta, like: Tensor) -> Tensor:
        rates = [1 - decay for key in self._offsets for decay in getattr(self, f"initial_{key}")]
        offsets = torch.cat([theta[key] for key in self._offsets])
        decays = 1 - constants(rates, like) * torch.exp(10 * offsets)
        # The published rule leaves the momenta's decays unclipped.
        return torch.cat([decays[:3], decays[3:].clamp(0, 1)])
