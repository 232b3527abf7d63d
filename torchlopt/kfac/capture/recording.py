"""`LayerRecorder`: while it is open, the operations of layers leave their calls on the autograd graph."""

import functools
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchlopt import _internals
from torchlopt._tree import tree_leaves
from torchlopt.kfac.capture import operations, recurrent
from torchlopt.kfac.capture.calls import Call, DenseCall
from torchlopt.kfac.capture.graph import Watched
from torchlopt.kfac.capture.layers import Slot, Use
from torchlopt.kfac.capture.modules import LAYER_TYPES, registered_type, rms_norm_type
from torchlopt.kfac.losses.base import Loss
from torchlopt.kfac.losses.known import LOSS_FUNCTIONS, LossCall


class _Open(threading.local):
    def __init__(self) -> None:
        self.recorders: list[LayerRecorder] = []
        self.while_any_is_open = ExitStack()


OPEN = _Open()


class LayerRecorder(TorchFunctionMode):
    """Records the calls on `params` for `owner`. Given their `model`, it also knows the layers that need modules.

    Attributes:
        losses: Those that were registered.
        loss_calls: The calls of torch's own loss functions.
    """

    def __init__(self, owner: object, params: Mapping[str, Tensor], model: nn.Module | None = None) -> None:
        super().__init__()
        self.losses: list[Loss] = []
        self.loss_calls: list[LossCall] = []
        self.watched = Watched(owner, params, has_experts=model is not None)
        self._operations = _OPERATIONS if model is None else _ALL_OPERATIONS
        self._module_hook: Any = None
        self._has_rms_norms = model is not None and bool(params) and any(map(rms_norm_type, model.modules()))

    def __enter__(self) -> "LayerRecorder":
        if not OPEN.recorders:
            OPEN.while_any_is_open.enter_context(_internals.no_donated_buffers())
        OPEN.recorders.append(self)
        if LAYER_TYPES or self._has_rms_norms:
            self._module_hook = nn.modules.module.register_module_forward_hook(self._module_ran)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if self._module_hook is not None:
            self._module_hook.remove()
        OPEN.recorders.remove(self)
        if not OPEN.recorders:
            OPEN.while_any_is_open.close()

    # A compiled graph would hide a layer's node, and the gradient of an output that a loss in the same graph reads.
    @_internals.runs_eagerly
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._operations:
            return self._run(func, types, args, kwargs or {})
        result = func(*args, **kwargs or {})
        if func in LOSS_FUNCTIONS:
            self.loss_calls.append(LossCall(func, args, kwargs or {}, result))
        return result

    def _run(self, func: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is F.multi_head_attention_forward:
            return self._attention(types, args, kwargs)
        if func in recurrent.LAYERS and self._watches(args):
            return recurrent.run_layers(self.watched, recurrent.LAYERS[func], *args)
        if func in recurrent.CELLS and self._watches(args) and not kwargs:
            return recurrent.run_cell(self.watched, recurrent.CELLS[func], *args)
        y, find_calls = self._compute(func, args, kwargs), self._operations[func]
        if find_calls and isinstance(y, Tensor) and y.requires_grad:
            found = find_calls(self.watched, y, *args, **kwargs)
            for call in [found] if isinstance(found, Call) else found or ():
                self.watched.keep(y, call)
        return y

    def _compute(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def _watches(self, args: Sequence[Any]) -> bool:
        is_recordable = torch.is_grad_enabled() and not _internals.is_checkpointing()
        return is_recordable and any(map(self.watched.slot, tree_leaves(args)))

    def _attention(self, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Attention arrives as one operation. Open it to see its projections, where this torch can."""
        attend = F.multi_head_attention_forward
        if (redispatch := getattr(torch.overrides, "redispatch_function", None)) is None:
            return attend(*args, **kwargs)
        with _AttentionProjections(self.watched, args[0] if args else kwargs["query"]):
            return redispatch(attend, types, args, kwargs)

    @_internals.runs_eagerly
    def _module_ran(self, module: nn.Module, args: Sequence[Any], y: Any) -> None:
        layer_type = registered_type(module) or (rms_norm_type(module) if self._has_rms_norms else None)
        if self in OPEN.recorders and layer_type and args and isinstance(y, Tensor) and y.requires_grad:
            weight, bias = layer_type.parameters_of(module)
            x = args[0].detach()
            inputs = functools.partial(torch.no_grad()(layer_type.inputs), module, x)
            if weight is None or layer_type.tag == "conv":
                return
            if layer_type.tag == "dense":
                call = operations.dense(self.watched, y, inputs(), weight, bias, layer_type.transposed)
            elif layer_type.tag == "embedding":
                call = operations.embedding(self.watched, y, inputs(), weight, getattr(module, "padding_idx", None))
            else:
                call = operations.scale(self.watched, y, inputs, weight, bias, axes_spanned(weight, y))
            call.trust = 0
            self.watched.keep(y, call)


class _AttentionProjections(TorchFunctionMode):
    """Gives query, key and value a call each, whether they come from one product, two or three."""

    def __init__(self, watched: Watched, query: Tensor) -> None:
        super().__init__()
        self._watched, self._width = watched, query.shape[-1]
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
            self._watched.keep(y, DenseCall(use, y, x, slice(start, start + self._width), self._sequences, memo))

    def _slot(self, tensor: Tensor | None, start: int) -> Slot | None:
        if tensor is None:
            return None
        base = _internals.base_of(tensor)
        param = tensor if self._watched.slot(tensor) or base is None else base
        slot = self._watched.slot(param)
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


_OPERATIONS = operations.BASIC | {F.multi_head_attention_forward: None}
_ALL_OPERATIONS = _OPERATIONS | operations.WITH_MODULES | dict.fromkeys([*recurrent.LAYERS, *recurrent.CELLS])
