"""The calls that each of torch's operations makes. These mirror its signatures, since any argument may come by name."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchlopt._precision import widen
from torchlopt.kfac.capture import _autograd, experts
from torchlopt.kfac.capture.calls import Call, TransposedConvCall
from torchlopt.kfac.capture.layers import Use
from torchlopt.kfac.capture.patches import ConvGeometry

if TYPE_CHECKING:
    from torchlopt.kfac.capture.recording import Recording


def _linear(rec: "Recording", y: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Call | None:
    return rec.dense(y, input, weight, bias, transposed=False) if weight.ndim == 2 else None


def _addmm(rec: "Recording", y: Tensor, input: Tensor, mat1: Tensor, mat2: Tensor, **factors: Any) -> Call | None:
    return None if factors else rec.dense(y, mat1, mat2, input, transposed=True)


def _matmul(rec: "Recording", y: Tensor, input: Tensor, other: Any = None, **_: Any) -> Call | None:
    return rec.dense(y, input, other, None, transposed=True) if getattr(other, "ndim", 0) == 2 else None


def _conv(
    rec: "Recording", y: Tensor, input: Tensor, weight: Tensor, bias: Any = None, *how: Any, **named: Any
) -> Call:
    return rec.conv(y, input, weight, bias, ConvGeometry.of(weight, *how, **named))


def _any_matmul(rec: "Recording", y: Tensor, input: Tensor, other: Any = None, **named: Any) -> Any:
    other = named.get("mat2", other)
    return _matmul(rec, y, input, other) or experts.batched_product(rec, y, input, other)


def _transposed_conv(
    rec: "Recording",
    y: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> list[Call]:
    geometry = ConvGeometry.of(weight, stride, padding, dilation, groups)
    extra = ConvGeometry.of(weight, output_padding).stride
    shift = rec.scale(y, Tensor, None, bias, 0)
    shift.shape = y.shape if y.ndim == weight.ndim else torch.Size([1, *y.shape])
    return [TransposedConvCall(Use("conv", rec.slot(weight), None, True, groups), y, input, geometry, extra), shift]


def _embedding(rec: "Recording", y: Tensor, input: Tensor, weight: Tensor, padding_idx: Any = None, **_: Any) -> Call:
    return rec.embedding(y, input, weight, padding_idx)


def _layer_norm(rec: "Recording", y: Tensor, input: Tensor, normalized_shape: Any, **named: Any) -> Call:
    normalised = _later(F.layer_norm, input, normalized_shape, eps=named["eps"])
    return rec.scale(y, normalised, named["weight"], named["bias"], len(normalized_shape))


def _rms_norm(rec: "Recording", y: Tensor, input: Tensor, normalized_shape: Any, **named: Any) -> Call:
    normalised = _later(F.rms_norm, input, normalized_shape, eps=named["eps"])
    return rec.scale(y, normalised, named["weight"], None, len(normalized_shape))


def _group_norm(rec: "Recording", y: Tensor, input: Tensor, num_groups: int, **named: Any) -> Call:
    return rec.scale(y, _later(F.group_norm, input, num_groups, eps=named["eps"]), named["weight"], named["bias"], 0)


def _batch_norm(rec: "Recording", y: Tensor, input: Tensor, running_mean: Any, running_var: Any, **named: Any) -> Call:
    if named["training"]:
        normalised = _later(_standardised, input, named["eps"])
    else:
        moments = [widen(buffer).clone() for buffer in (running_mean, running_var)]
        normalised = _later(F.batch_norm, input, *moments, eps=named["eps"])
    return rec.scale(y, normalised, named["weight"], named["bias"], 0)


def _standardised(x: Tensor, eps: float) -> Tensor:
    """BatchNorm in training mode. On a CPU these reductions are several times as fast as its own."""
    planes = x.reshape(*x.shape[:2], -1)
    count = len(planes) * planes.shape[2]
    centred = planes - planes.sum(2, keepdim=True).sum(0) / count
    variance = torch.linalg.vector_norm(centred, dim=2, keepdim=True).square().sum(0) / count
    return centred.mul_((variance + eps).rsqrt()).reshape(x.shape)


def _later(normalise: Callable[..., Tensor], x: Tensor, *args: Any, **named: Any) -> Callable[[], Tensor]:
    x = x.detach()
    return lambda: normalise(widen(x), *args, **named)


FIRST: dict[Any, Any] = {
    F.linear: _linear,
    F.embedding: _embedding,
    F.layer_norm: _layer_norm,
    F.rms_norm: _rms_norm,
    F.group_norm: _group_norm,
    F.batch_norm: _batch_norm,
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _conv),
    **dict.fromkeys((torch.addmm, Tensor.addmm), _addmm),
    **dict.fromkeys((torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__), _matmul),
}
# Those that the first release did not know, and that its runs go on without.
FURTHER: dict[Any, Any] = {
    torch.einsum: experts.einsum,
    _autograd.grouped_mm: experts.grouped_product,
    **dict.fromkeys((F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d), _transposed_conv),
    **dict.fromkeys((torch.matmul, torch.bmm, Tensor.matmul, Tensor.bmm, Tensor.__matmul__), _any_matmul),
}
