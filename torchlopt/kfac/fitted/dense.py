"""`FitRecorder`: it also runs the model's large dense layers through `linalg.product`, forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchlopt import _internals
from torchlopt.kfac.capture.recording import LayerRecorder
from torchlopt.linalg import product, suits_onednn

# In multiplications. Below this, autograd nodes in Python cost more than they save.
_MIN_WORK = 2**24


class FitRecorder(LayerRecorder):
    """The results differ from the model's own by rounding, so an optimizer's passes do not use it."""

    def _compute(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        operands = None if kwargs else _operands(func, *args)
        if operands is None or not _is_worth_it(*operands):
            return func(*args, **kwargs)
        x, weight, bias = operands
        rows, matrix = x.flatten(0, -2), weight.T if func is F.linear else weight
        y = _Affine.apply(rows, matrix, bias, _ToParameters.apply(matrix, bias, [rows]))
        return y.unflatten(0, x.shape[:-1]) if x.ndim > 2 else y


def _operands(func: Any, *args: Any) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """The input, the weight and the bias of a well-formed dense layer."""
    if func is F.linear:
        x, weight, bias, axis = args[0], args[1], args[2] if len(args) > 2 else None, 1
    elif func is torch.addmm and len(args) == 3 and args[1].ndim == 2:
        (bias, x, weight), axis = args, 0
    else:
        return None
    fits = not x.is_nested and x.ndim >= 2 and weight.ndim == 2 and x.shape[-1] == weight.shape[axis]
    return (x, weight, bias) if fits and (bias is None or bias.shape == (weight.shape[1 - axis],)) else None


def _is_worth_it(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    rows, tensors = x.shape[:-1].numel(), [x, weight] if bias is None else [x, weight, bias]
    if rows * weight.numel() < _MIN_WORK or not suits_onednn(rows, len(weight), weight.shape[1], *tensors):
        return False
    return not torch.is_autocast_enabled("cpu") and not _internals.is_checkpointing()


class _Affine(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(rows: Tensor, matrix: Tensor, bias: Tensor | None, to_parameters: Tensor) -> Tensor:
        # A view that is made in here could not be changed in place.
        y = product(rows[None], matrix[None])[0].detach()
        return y if bias is None else y.add_(bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> Any:
        _, matrix = ctx.saved_tensors
        return product(d[None], matrix.T[None])[0] if ctx.needs_input_grad[0] else None, None, None, d


class _ToParameters(torch.autograd.Function):
    """The gradients of the weight and the bias have a node of their own, which autograd skips unless one is wanted.

    The rows come in a list, so that it does not lie on the way to them.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(matrix: Tensor, bias: Tensor | None, rows: list[Tensor]) -> Tensor:
        return matrix.new_zeros(()).expand(len(rows[0]), matrix.shape[1])

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        (ctx.rows,) = inputs[2]

    @staticmethod
    def backward(ctx: Any, d: Tensor) -> Any:
        wants_matrix, wants_bias, _ = ctx.needs_input_grad
        return ctx.rows.T @ d if wants_matrix else None, d.sum(0) if wants_bias else None, None
