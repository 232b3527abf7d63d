"""The LSTM of the published rules, which has another gate order than `torch.nn.LSTM`, and a forget bias of 1.

A state is the hidden vector and the cell, side by side along the last axis.
"""

import torch
from torch import Tensor

from torchlopt._checks import check_count
from torchlopt.learned.network import dense, dense_weights
from torchlopt.learned.rule import Theta, Weight, constant

_MAX_SIZE = 2048
_GATES = "rnn_params/rnn/linear"
_INITIAL = ("lstm_init_state/hidden", "lstm_init_state/cell")


def check_lstm_size(name: str, size: int) -> None:
    """Refuse a size that is not an integer, or is past the limit."""
    check_count(name, size, maximum=_MAX_SIZE)


def lstm_weights(inputs: int, size: int) -> dict[str, Weight]:
    """Declare the gates and the learned first state."""
    return dense_weights(_GATES, inputs + size, 4 * size) | {key: constant(0.0, (1, size)) for key in _INITIAL}


def initial_lstm_state(theta: Theta) -> Tensor:
    """The state before the first step."""
    return torch.cat([theta[key][0] for key in _INITIAL])


def lstm(theta: Theta, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the next state."""
    hidden, cell = state.chunk(2, -1)
    write, value, forget, read = dense(theta, _GATES, torch.cat([x, hidden], -1)).chunk(4, -1)
    cell = torch.sigmoid(forget + 1) * cell + torch.sigmoid(write) * torch.tanh(value)
    hidden = torch.sigmoid(read) * torch.tanh(cell)
    return hidden, torch.cat([hidden, cell], -1)
