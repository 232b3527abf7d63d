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

from torchlopt._tree import tree_leaves
from torchlopt.kfac.capture import _autograd, experts, operations, recurrent
from torchlopt.kfac.capture.calls import Call, ConvCall, DenseCall, EmbeddingCall, ScaleCall
from torchlopt.kfac.capture.graph import mark
from torchlopt.kfac.capture.layers import Slot, Use
from torchlopt.kfac.capture.modules import LAYER_TYPES, registered_type, rms_norm_type
from torchlopt.kfac.capture.patches import ConvGeometry
from torchlopt.kfac.losses.base import Loss
from torchlopt.kfac.losses.names import LOSS_FUNCTIONS, LossCall


class _Open(threading.local):
    def __init__(self) -> None:
        self.recordings: list[Recording] = []
        self.while_any_is_open = ExitStack()


OPEN = _Open()


class Recording(TorchFunctionMode):
    """Watches the tensors in `params`, which it knows by identity. `owner` tells its marks from another's.

    With `all_layers` it also sees the layers of `model` that the first release left generic.

    Attributes:
        losses: Those that were registered.
        loss_calls: The calls of torch's own loss functions.
    """

    def __init__(
        self, owner: object, params: Mapping[str, Tensor], all_layers: bool = False, model: Any = None
    ) -> None:
        super().__init__()
        self.losses: list[Loss] = []
        self.loss_calls: list[LossCall] = []
        self._owner, self._all_layers = owner, all_layers
        self._operations = _ALL_OPERATIONS if all_layers else _OPERATIONS
        self._keys = {id(param): key for key, param in params.items() if param.requires_grad}
        self._module_hook: Any = None
        self._has_rms_norms = all_layers and bool(params) and any(map(rms_norm_type, model.modules()))

    def __enter__(self) -> "Recording":
        if not OPEN.recordings:
            OPEN.while_any_is_open.enter_context(_autograd.no_donated_buffers())
        OPEN.recordings.append(self)
        if LAYER_TYPES or self._has_rms_norms:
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
        if func in self._operations:
            return self._run(func, types, args, kwargs or {})
        result = func(*args, **kwargs or {})
        if func in LOSS_FUNCTIONS:
            self.loss_calls.append(LossCall(func, args, kwargs or {}, result))
        return result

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
        if self._all_layers and (use := experts.expert_use(self, weight, transposed)):
            return DenseCall(use, y, x)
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
        if func in recurrent.LAYERS and self._watches(args):
            return recurrent.run_layers(self, recurrent.LAYERS[func], *args)
        if func in recurrent.CELLS and self._watches(args) and not kwargs:
            return recurrent.run_cell(self, recurrent.CELLS[func], *args)
        y, find_calls = func(*args, **kwargs), self._operations[func]
        if find_calls and isinstance(y, Tensor) and y.requires_grad and (found := find_calls(self, y, *args, **kwargs)):
            for call in found if isinstance(found, list) else [found]:
                self.keep(y, call)
        return y

    def _watches(self, args: Sequence[Any]) -> bool:
        return torch.is_grad_enabled() and not _autograd.is_checkpointing() and any(map(self.slot, tree_leaves(args)))

    def _attention(self, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Attention arrives as one operation. Open it to see its projections, where this torch can."""
        attend = F.multi_head_attention_forward
        if (redispatch := getattr(torch.overrides, "redispatch_function", None)) is None:
            return attend(*args, **kwargs)
        with _AttentionProjections(self, args[0] if args else kwargs["query"]):
            return redispatch(attend, types, args, kwargs)

    @_autograd.runs_eagerly
    def _module_ran(self, module: nn.Module, args: Sequence[Any], y: Any) -> None:
        layer_type = registered_type(module) or (rms_norm_type(module) if self._has_rms_norms else None)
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


_OPERATIONS = operations.FIRST | {F.multi_head_attention_forward: None}
_ALL_OPERATIONS = _OPERATIONS | operations.FURTHER | dict.fromkeys([*recurrent.LAYERS, *recurrent.CELLS])
