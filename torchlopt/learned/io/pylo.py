"""PyLO's safetensors, renamed and transposed to the JAX originals' keys. The shapes make its config.json needless."""

import re
from typing import Any

import torch
from torch import Tensor

from torchlopt._files import shapes_in
from torchlopt.learned.rule import Theta
from torchlopt.learned.rules.elementwise.velo import BLOCK_ORDER, STACK, VeLO

_CONTROLLER_LAYERS = {
    "mix_layer1": "linear",
    "mix_layer2": "linear_1",
    "final_mix_layer": "linear_2",
    "lstm.linear": "rnn/linear",
    "rnn_to_controls": "rnn_to_controls",
    "step_size": "step_size",
}


class _Tensors(dict[str, Tensor]):
    def __missing__(self, key: str) -> Tensor:
        raise ValueError(f"It lacks the tensor {key!r}.")

    def matrix(self, key: str, rank: int = 2) -> Tensor:
        """PyLO's matrices are (outputs, inputs)."""
        if self[key].ndim != rank:
            raise ValueError(f"Its tensor {key!r} has shape {tuple(self[key].shape)}, and must have {rank} axes.")
        return self[key].mT.contiguous()

    def numbered(self, pattern: str) -> list[str]:
        """The numbers that stand for the group in `pattern`, in order."""
        return sorted((match[1] for key in self if (match := re.fullmatch(pattern, key))), key=int)


def read(file: Any) -> Theta:
    """The weights in an open file."""
    shapes = shapes_in(file)
    readers = {"network.": _meta_mlp, "lstm": _velo_controller, "input_weights_": _velo_stack, "w0.": dict}
    found = [reader for prefix, reader in readers.items() if any(key.startswith(prefix) for key in shapes)]
    if not found:
        raise ValueError(
            f"It holds no rule of torchlopt's or PyLO's: its tensors are {sorted(shapes)[:5]}. Is it a model's file?"
        )
    tensors = _Tensors({key: file.get_tensor(key).clone() for key in shapes})
    return {key: value for reader in found for key, value in reader(tensors).items()}  # type: ignore[operator]


def _meta_mlp(tensors: _Tensors) -> Theta:
    layers = ["input", *(f"linear_{n}" for n in tensors.numbered(r"network\.linear_(\d{1,3})\.weight")), "output"]
    theta = {"momentum_decays": torch.zeros(3), "rms_decays": torch.zeros(1), "adafactor_decays": torch.zeros(3)}
    for number, layer in enumerate(layers):
        theta[f"nn/~/w{number}"] = tensors.matrix(f"network.{layer}.weight")
        theta[f"nn/~/b{number}"] = tensors[f"network.{layer}.bias"]
    _check_all_used(tensors, "network.", 2 * len(layers))
    return theta


def _velo_controller(tensors: _Tensors) -> Theta:
    theta = {
        f"lstm_init_state/{part}": tensors[f"lstm_init_state.{n}"].flatten()[None]
        for n, part in enumerate(("hidden", "cell"))
    }
    for theirs, ours in _CONTROLLER_LAYERS.items():
        theta[f"rnn_params/{ours}/w"] = tensors.matrix(f"{theirs}.weight")
        theta[f"rnn_params/{ours}/b"] = tensors[f"{theirs}.bias"]
    return theta


def _velo_stack(tensors: _Tensors) -> Theta:
    first, widths = tensors.matrix("input_weights_", 3), [VeLO._features.widths[block] for block in BLOCK_ORDER]
    if first.shape[1] != sum(widths):
        raise ValueError(f"Its tensor 'input_weights_' has {first.shape[1]} inputs, and VeLO has {sum(widths)}.")
    theta = {f"{STACK}w0__{number}": block.contiguous() for number, block in enumerate(first.split(widths, 1))}
    theta[f"{STACK}b0"] = tensors["input_bias_"]
    # The same names without the last underscore are PyLO's scratch space.
    hidden = [f"hidden_{{}}_.{n}" for n in tensors.numbered(r"hidden_weights_\.(\d{1,3})")]
    for number, layer in enumerate([*hidden, "output_{}_"], start=1):
        theta[f"{STACK}w{number}"] = tensors.matrix(layer.format("weights"), 3)
        theta[f"{STACK}b{number}"] = tensors[layer.format("bias")]
    _check_all_used(tensors, "hidden_bias_.", len(hidden))
    return theta


def _check_all_used(tensors: _Tensors, prefix: str, expected: int) -> None:
    """Without this, a hidden layer that had lost its matrix would pass for a shallower network."""
    if len(keys := [key for key in tensors if key.startswith(prefix)]) != expected:
        raise ValueError(f"It lacks a layer's matrix: the tensors {sorted(keys)} do not pair up.")
