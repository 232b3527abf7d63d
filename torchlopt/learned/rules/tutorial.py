"""The two small networks of learned_optimization's tutorial."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchlopt._checks import check_decay
from torchlopt.learned.rule import Theta, Weight
from torchlopt.learned.rules.features import moderate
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
from torchlopt.learned.tensorwise import Leaf, Marks, Run, State, Stepped, TensorwiseRule

_LAYER_KEY = "mlp/{layer}/{leaf}"


@dataclass(frozen=True)
class PerParamMLP(TensorwiseRule):
    """An MLP with one hidden layer reads each element's raw value, momentum and gradient.

    (d, a) = MLP(p, m, g);    update = -0.01 * d * exp(0.01 * a)
    """

    decay: float = 0.9
    hidden_size: int = 64

    name: ClassVar[str] = "per_param_mlp"
    _is_entrywise: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_decay("decay", self.decay)
        check_network_size(self.hidden_size, 1)

    def _weights(self) -> dict[str, Weight]:
        return mlp_weights(_LAYER_KEY, (3, self.hidden_size, 2))

    def _init_tensor(self, theta: Theta, param: Tensor, marks: Marks) -> State:
        return {"momentum": torch.zeros_like(param)}

    def _step(self, theta: Theta, leaf: Leaf, count: Tensor) -> Stepped:
        momentum = self.decay * leaf.state["momentum"] + (1 - self.decay) * leaf.grad
        inputs = [x.unsqueeze(0) for x in (moderate(leaf.param), momentum, leaf.grad)]
        d, a = run_at_each_element(mlp_layers(theta, _LAYER_KEY, 2), inputs, leaf.param.shape)
        return 0.01 * d * torch.exp(0.01 * a), {"momentum": momentum}


@dataclass(frozen=True)
class LSTMController(TensorwiseRule):
    """One LSTM reads the raw loss, and sets SGD's learning rate to `0.01 * exp(dense(output))`."""

    hidden_size: int = 128

    name: ClassVar[str] = "lstm_controller"
    _is_entrywise: ClassVar[bool] = True
    needs_loss: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_lstm_size("hidden_size", self.hidden_size)

    def _weights(self) -> dict[str, Weight]:
        return lstm_weights(1, self.hidden_size) | dense_weights("readout", self.hidden_size, 1)

    def _init_model(self, theta: Theta, num_steps: Any) -> State:
        return {"lstm": initial_lstm_state(theta)}

    def _steps(self, theta: Theta, leaves: list[Leaf], run: Run) -> tuple[list[Stepped], State]:
        output, state = lstm(theta, run.loss.unsqueeze(0), run.state["lstm"])
        lr = 0.01 * dense(theta, "readout", output)[0].exp()
        return [(lr.to(leaf.grad) * leaf.grad, {}) for leaf in leaves], {"lstm": state}
