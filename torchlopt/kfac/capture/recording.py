"""`Recording`: while it is open, the operations of layers leave their calls on the autograd graph."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchlopt._precision import widen
from torchlopt.kfac.capture import _autograd
from torchlopt.kfac.capture.calls import Call, ConvCall, DenseCall, EmbeddingCall, ScaleCall
from torchlopt.kfac.capture.graph import mark
from torchlopt.kfac.capture.layers import Slot, Use
from torchlopt.kfac.capture.modules import LAYER_TYPES, registered_type
from torchlopt.kfac.capture.patches import ConvGeometry
from torchlopt.kfac.losses.base import Loss


class _Open(threading.local):
    def __init__(self) -> None:
        self.recordings: list[Recording] = []
        self.while_any_is_open = ExitStack()


OPEN = _Open()


class Recording(TorchFunctionMode):
    """Watches the tensors in `params`, which it knows by identity. `owner` tells its marks from another's."""

    def __init__(self, owner: object, params: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.losses: list[Loss] = []
        self._owner = owner
        self._keys = {id(param): key for key, param in params.items() if param.requires_grad}
        self._module_hook: Any = None

    def __enter__(self) -> "Recording":
        if not OPEN.recordings:
            OPEN.while_any_is_open.enter_context(_autograd.no_donated_buffers())
        OPEN.recordings.append(self)
        if LAYER_TYPES:
            self._module_hook = nn.modules.module.register_module_forward_hook(self._module_ran)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if self._module_hook is not None:
            self._module_hook.remove()
        OPEN.recordings.remove(self)
        if not OPEN.recordings:
            OPEN.while_any_is_open.close()

    # A compiled graph would hide a layer's node, and the gradient of an output that a loss in the same graph reads.
    @_autograd.runs_eagerly
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _OPERATIONS:
            return self._run(func, types, args, kwargs or {})
        return func(*args, **kwargs or {})

    def keep(self, output: Tensor, call: Call) -> None:
        """Leave `call` on the graph, if it uses a watched parameter."""
        if call.use.weight or call.use.bias:
            mark(self._owner, output, call)

    def slot(self, tensor: Tensor | None) -> Slot | None:
        """The slot of a watched parameter."""
        return Slot(self._keys[id(tensor)]) if id(tensor) in self._keys else None

    def dense(
        self, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, by_hand: bool = False
    ) -> Call:
        """The call of a matrix product. Its weight may be a transposed view of a parameter."""
        base = _autograd.base_of(weight)
        if base is not None and not self.slot(weight) and base.ndim == 2 and weight.is_set_to(base.T):
            weight, transposed = base, not transposed
        bias_slot = (
            self.slot(bias) if bias is not None and bias.numel() == y.shape[-1] == bias.shape[-1:].numel() else None
        )
        return DenseCall(Use("dense", self.slot(weight), bias_slot, transposed, by_hand=by_hand), y, x)

    def conv(
        self, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: ConvGeometry, by_hand: bool = False
    ) -> Call:
        """The call of a convolution."""
        return ConvCall(
            Use("conv", self.slot(weight), self.slot(bias), False, geometry.groups, by_hand), y, x, geometry
        )

    def embedding(self, y: Tensor, x: Tensor, weight: Tensor, padding_idx: int | None, by_hand: bool = False) -> Call:
        """The call of a look-up."""
        use = Use("embedding", self.slot(weight), transposed=True, by_hand=by_hand)
        return EmbeddingCall(use, y, x, len(weight), padding_idx)

    def scale(
        self,
        y: Tensor,
        normalised: Callable[[], Tensor],
        scale: Tensor | None,
        shift: Tensor | None,
        trailing: int,
        by_hand: bool = False,
    ) -> Call:
        """The call of a scale and shift."""
        use = Use("scale_and_shift", self.slot(scale), self.slot(shift), by_hand=by_hand)
        return ScaleCall(use, y, normalised, trailing)

    def _run(self, func: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is F.multi_head_attention_forward:
            return self._attention(types, args, kwargs)
        y = func(*args, **kwargs)
        if isinstance(y, Tensor) and y.requires_grad and (call := _OPERATIONS[func](self, y, *args, **kwargs)):
            self.keep(y, call)
        return y

    def _attention(self, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Attention arrives as one operation. Open it to see its projections, where this torch can."""
        attend = F.multi_head_attention_forward
        if (redispatch := getattr(torch.overrides, "redispatch_function", None)) is None:
            return attend(*args, **kwargs)
        with _AttentionProjections(self, args[0] if args else kwargs["query"]):
            return redispatch(attend, types, args, kwargs)

    def _module_ran(self, module: nn.Module, args: Sequence[Any], y: Any) -> None:
        layer_type = registered_type(module)
        if self in OPEN.recordings and layer_type and args and isinstance(y, Tensor) and y.requires_grad:
            weight, bias = layer_type.parameters_of(module)
            x = args[0].detach()
            inputs = functools.partial(torch.no_grad()(layer_type.inputs), module, x)
            if weight is None or layer_type.tag == "conv":
                return
            if layer_type.tag == "dense":
                call = self.dense(y, inputs(), weight, bias, layer_type.transposed)
            elif layer_type.tag == "embedding":
                call = self.embedding(y, inputs(), weight, getattr(module, "padding_idx", None))
            else:
                call = self.scale(y, inputs, weight, bias, axes_spanned(weight, y))
            call.trust = 0
            self.keep(y, call)


class _AttentionProjections(TorchFunctionMode):
    """Gives query, key and value a call each, whether they come from one product, two or three."""

    def __init__(self, recording: Recording, query: Tensor) -> None:
        super().__init__()
        self._recording, self._width = recording, query.shape[-1]
        self._sequences = query.shape[1] if query.ndim == 3 else 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        y = func(*args, **kwargs or {})
        if func is F.linear and y.requires_grad:
            self._projected(y, *args, **kwargs or {})
        return y

    def _projected(self, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        memo: Any = {} if len(weight) > self._width else None
        for start in range(0, len(weight), self._width):
            use = Use("dense", self._slot(weight, start), self._slot(bias, start))
            self._recording.keep(y, DenseCall(use, y, x, slice(start, start + self._width), self._sequences, memo))

    def _slot(self, tensor: Tensor | None, start: int) -> Slot | None:
        if tensor is None:
            return None
        base = _autograd.base_of(tensor)
        param = tensor if self._recording.slot(tensor) or base is None else base
        slot = self._recording.slot(param)
        if slot is None or len(param) == self._width:
            return slot
        start += (int(tensor.storage_offset()) - int(param.storage_offset())) // param.stride(0)
        return Slot(slot.key, (start, start + self._width))


def axes_spanned(param: Tensor, y: Tensor) -> int:
    """How many last axes of `y` a scale or shift spans, or 0 if it has one value per channel on axis 1."""
    if 0 < param.ndim <= y.ndim and param.numel() == y.shape[-param.ndim :].numel():
        return param.ndim
    if y.ndim > 1 and param.numel() == y.shape[1]:
        return 0
    raise ValueError(
        f"A scale or shift of shape {tuple(param.shape)} does not fit an output of shape {tuple(y.shape)}. "
        "It must span the output's last axes, or hold one value for each index of axis 1."
    )


# These mirror torch's own signatures, since callers may pass any argument by name.


def _linear(rec: Recording, y: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Call | None:
    return rec.dense(y, input, weight, bias, transposed=False) if weight.ndim == 2 else None


def _addmm(rec: Recording, y: Tensor, input: Tensor, mat1: Tensor, mat2: Tensor, **factors: Any) -> Call | None:
    return None if factors else rec.dense(y, mat1, mat2, input, transposed=True)


def _matmul(rec: Recording, y: Tensor, input: Tensor, other: Any = None, **_: Any) -> Call | None:
    return rec.dense(y, input, other, None, transposed=True) if getattr(other, "ndim", 0) == 2 else None


def _conv(rec: Recording, y: Tensor, input: Tensor, weight: Tensor, bias: Any = None, *how: Any, **named: Any) -> Call:
    return rec.conv(y, input, weight, bias, ConvGeometry.of(weight, *how, **named))


def _embedding(rec: Recording, y: Tensor, input: Tensor, weight: Tensor, padding_idx: Any = None, **_: Any) -> Call:
    return rec.embedding(y, input, weight, padding_idx)


def _layer_norm(rec: Recording, y: Tensor, input: Tensor, normalized_shape: Any, **named: Any) -> Call:
    normalised = _later(F.layer_norm, input, normalized_shape, eps=named["eps"])
    return rec.scale(y, normalised, named["weight"], named["bias"], len(normalized_shape))


def _rms_norm(rec: Recording, y: Tensor, input: Tensor, normalized_shape: Any, **named: Any) -> Call:
    normalised = _later(F.rms_norm, input, normalized_shape, eps=named["eps"])
    return rec.scale(y, normalised, named["weight"], None, len(normalized_shape))


def _group_norm(rec: Recording, y: Tensor, input: Tensor, num_groups: int, **named: Any) -> Call:
    return rec.scale(y, _later(F.group_norm, input, num_groups, eps=named["eps"]), named["weight"], named["bias"], 0)


def _batch_norm(rec: Recording, y: Tensor, input: Tensor, running_mean: Any, running_var: Any, **named: Any) -> Call:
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


_OPERATIONS: dict[Any, Any] = {
    F.linear: _linear,
    F.embedding: _embedding,
    F.layer_norm: _layer_norm,
    F.rms_norm: _rms_norm,
    F.group_norm: _group_norm,
    F.batch_norm: _batch_norm,
    F.multi_head_attention_forward: None,
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _conv),
    **dict.fromkeys((torch.addmm, Tensor.addmm), _addmm),
    **dict.fromkeys((torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__), _matmul),
}
