"""Dense layers, the MLP that a per-element rule runs at every element, and the published rules' LSTM.

That LSTM has another gate order than `torch.nn.LSTM`, and a forget bias of 1. Its state is the hidden vector and
the cell, side by side along the last axis.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchlopt._checks import check_count
from torchlopt.learned.rule import Theta, Weight, constant, truncated_normal

# A matrix of shape (inputs, outputs), and its bias.
Layer: TypeAlias = tuple[Tensor, Tensor]

MAX_HIDDEN_SIZE = 1024
MAX_HIDDEN_LAYERS = 16
# The inputs and activations of a whole embedding would take hundreds of times its size.
_ELEMENTS_AT_ONCE = 2**20
# A CPU is faster on pieces that stay in its cache. The compiler would unroll the loop over them.
_ELEMENTS_IN_CACHE = 2**15


class NetworkShape(NamedTuple):
    """What the kernels need to know of a packed network, whose outputs are (d, a)."""

    hidden_size: int
    hidden_layers: int
    exp_mult: float

    def sizes(self, inputs: int, outputs: int = 2) -> list[int]:
        """The widths from the inputs to the outputs."""
        return [inputs, *[self.hidden_size] * self.hidden_layers, outputs]

    def packed_size(self, inputs: int) -> int:
        """The length of what `pack` gives."""
        return sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(self.sizes(inputs)))


def check_network_size(hidden_size: int, hidden_layers: int, prefix: str = "") -> None:
    """Refuse sizes that are not integers, or are past the limits."""
    check_count(f"{prefix}hidden_size", hidden_size, maximum=MAX_HIDDEN_SIZE)
    check_count(f"{prefix}hidden_layers", hidden_layers, maximum=MAX_HIDDEN_LAYERS)


def dense_weights(key: str, inputs: int, outputs: int) -> dict[str, Weight]:
    """Declare one layer, under `key/w` and `key/b`."""
    return mlp_weights(key + "/{leaf}", (inputs, outputs))


def dense(theta: dict[str, Tensor], key: str, x: Tensor) -> Tensor:
    """Run a layer that `dense_weights` declared."""
    return x @ theta[f"{key}/w"] + theta[f"{key}/b"]


def mlp_weights(key: str, sizes: Sequence[int]) -> dict[str, Weight]:
    """Declare an MLP. `key` names each weight from its `layer` number and its `leaf`, "w" or "b"."""
    weights = {}
    for layer, (inputs, outputs) in enumerate(pairwise(sizes)):
        weights[key.format(layer=layer, leaf="w")] = truncated_normal((inputs, outputs), inputs)
        weights[key.format(layer=layer, leaf="b")] = constant(0.0, (outputs,))
    return weights


def mlp_layers(theta: dict[str, Tensor], key: str, count: int, first: int = 0) -> list[Layer]:
    """The layers that `mlp_weights` declared, from `first` up to `count`."""
    return [(theta[key.format(layer=i, leaf="w")], theta[key.format(layer=i, leaf="b")]) for i in range(first, count)]


def pack(layers: Sequence[Layer]) -> Tensor:
    """One vector of each layer's matrix and then its bias. Leading axes are kept."""
    return torch.cat([part for matrix, bias in layers for part in (matrix.flatten(-2), bias)], -1)


def unpack(packed: Tensor, sizes: Sequence[int]) -> list[Layer]:
    """Undo `pack`."""
    parts = packed.split([size for inputs, outputs in pairwise(sizes) for size in (inputs * outputs, outputs)])
    return [(matrix.view(-1, len(bias)), bias) for matrix, bias in zip(parts[::2], parts[1::2], strict=True)]


def run_at_each_element(layers: Sequence[Layer], inputs: Sequence[Tensor], shape: torch.Size) -> Tensor:
    """Run an MLP on inputs that broadcast to (width, *shape), and return (outputs, *shape)."""
    most = _ELEMENTS_IN_CACHE if inputs[0].is_cpu and not torch.compiler.is_compiling() else _ELEMENTS_AT_ONCE
    if shape.numel() > most:
        axis = shape.index(max(shape))
        length = max(1, most * shape[axis] // shape.numel())
        pieces = zip(*(block.expand(-1, *shape).split(length, axis + 1) for block in inputs), strict=True)
        return torch.cat([_run(layers, piece, piece[0].shape[1:]) for piece in pieces], axis + 1)
    return _run(layers, inputs, shape)


def _run(layers: Sequence[Layer], inputs: Sequence[Tensor], shape: torch.Size) -> Tensor:
    x = torch.cat([block.expand(-1, *shape) for block in inputs]).reshape(-1, shape.numel())
    for number, (matrix, bias) in enumerate(layers):
        x = torch.addmm(bias.unsqueeze(1), matrix.T, x.relu_() if number else x)
    return x.view(-1, *shape)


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
