"""Celo2's step in place. Tensors of one form are stacked, a bounded piece at a time, and torch finishes each."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlopt import _rounding
from torchlopt._precision import full_precision_products
from torchlopt.learned.guard import all_finite
from torchlopt.learned.kernels import tensor_table
from torchlopt.learned.kernels.interface import Binding, Phases, own_entry
from torchlopt.learned.layout import axes_of_state
from torchlopt.learned.rules.elementwise.kernel import PerElementKernel, chosen
from torchlopt.learned.rules.elementwise.operands import bind_operand
from torchlopt.learned.rules.elementwise.passes import ElementPasses
from torchlopt.learned.rules.features import moderate

# A piece holds this share of the model, or this many elements, or one matrix. It is copied about five times.
_PIECES, _LEAST_PIECE = 64, 2**18


class _Piece(NamedTuple):
    """The tensors at `places`, or the `part` of each along its first own axis.

    With `passes`, their `matrix_axes` go last in the stack. Without, the rule's plain code steps `state`.
    """

    places: list[int]
    rows: Tensor
    part: slice | None
    state: dict[str, list[Tensor]]
    passes: ElementPasses | None = None
    matrix_axes: tuple[int, ...] = ()


class Celo2Kernel(PerElementKernel):
    """The passes give the MLP's output. Orthogonalisation needs whole matrices, so it serves no shards."""

    @classmethod
    def steps_in_place(cls, binding: Binding, param: Tensor) -> bool:
        return True

    def __init__(self, binding: Binding, params: list[Tensor], grads: list[Tensor]) -> None:
        super().__init__(binding, params, grads)
        forms = defaultdict(list)
        for place, (param, state) in enumerate(zip(params, binding.states, strict=True)):
            forms[param.shape, param.dtype, *((name, value.shape) for name, value in state.items())].append(place)
        budget = max(_LEAST_PIECE, sum(map(Tensor.numel, params)) // _PIECES)
        self._pieces: list[_Piece] = []
        for places in forms.values():
            count = max(1, budget // params[places[0]].numel())
            for first in range(0, len(places), count):
                self._pieces += self._bind_pieces(places[first : first + count], params, budget)
        self._gains = torch.ones_like(self._prepared["decays"][..., 0])

    def phases(self, params: list[Tensor], grads: list[Tensor], loss: Tensor | None) -> Phases:
        guard = self.binding.guard
        taken: Tensor | bool = True
        if guard is not None:
            finite = all_finite(grads)
            taken = guard.allows(bool(finite) if self._passes_type.reads_verdict else finite, loss)
        if taken is False:
            return
        with full_precision_products(self.binding.device):
            for piece in self._pieces:
                own_params, own_grads = ([self._view(piece, each[i]) for i in piece.places] for each in (params, grads))
                self._step(piece, own_params, own_grads, taken)
        self._count.add_(taken)
        yield from ()

    def _bind_pieces(self, places: list[int], params: list[Tensor], budget: int) -> Iterator[_Piece]:
        binding, skip, device = self.binding, self.binding.particle_axes, self.binding.device
        param, states = params[places[0]], [binding.states[place] for place in places]
        rows = tensor_table.upload([binding.step_sizes.rows[place] for place in places], device)
        if (axes := self._matrix_axes(param, states[0])) is not None:
            operands = [bind_operand(binding, place, params[place], params[place], axes) for place in places]
            passes = self._passes_type(binding, operands, self._prepared["decays"], keeps_params=True)
            yield _Piece(places, rows, None, {}, passes, tuple(skip + axis for axis in axes))
            return
        state = {
            name: [
                own_entry(each, name, device, torch.float32 if like.is_floating_point() else like.dtype)
                for each in states
            ]
            for name, like in list(states[0].items())
        }
        if "mu" in state and any(state[name][0].shape != param.shape for name in ("mu", "nu")):
            raise ValueError(
                f"The state does not belong to a parameter of shape {tuple(param.shape)}. "
                "Call init with these parameters."
            )
        if "mu" not in state or param.numel() <= budget or param.ndim == skip:
            yield _Piece(places, rows, None, state)
            return
        length = param.shape[skip]
        stride = max(1, budget * length // param.numel())
        for first in range(0, length, stride):
            yield _Piece(places, rows, slice(first, min(first + stride, length)), state)

    def _matrix_axes(self, param: Tensor, state: dict[str, Tensor]) -> tuple[int, int] | None:
        """The channel axes, if the passes can take the tensor. They need those to be the factored ones too."""
        if "mu" in state:
            return None
        skip = self.binding.particle_axes
        axes = self.binding.rule._channel_axes(param.ndim - skip, state)
        factored = axes_of_state(param.shape[skip:], *(state[key].shape[skip + 1 :] for key in ("row", "column")))
        return axes if sorted(factored) == list(axes) else None

    def _view(self, piece: _Piece, tensor: Tensor) -> Tensor:
        if piece.part is not None:
            return tensor[*[slice(None)] * self.binding.particle_axes, piece.part]
        return tensor.movedim(piece.matrix_axes, (-2, -1)) if piece.matrix_axes else tensor

    def _step(self, piece: _Piece, params: list[Tensor], grads: list[Tensor], taken: Tensor | bool) -> None:
        rule, old = self.binding.rule, _stack(params)
        update = self._orthogonal_update(piece.passes, old, grads, taken) if piece.passes else None
        decayed = moderate(old)
        if update is None:
            update = self._plain_update(piece, decayed, grads, taken)
        sizes = self.binding.step_sizes.table.index_select(0, piece.rows).float()
        lr, weight_decay = sizes.view(-1, *[1] * (old.ndim - 1), 2).unbind(-1)
        update.mul_(rule.lr).addcmul_(decayed, weight_decay + rule.lr * rule.weight_decay, value=-1)
        new = torch.where((lr != 0) & taken, update.mul_(lr).add_(old), old)
        if params[0].element_size() == 2:
            new = self._rounded(piece, new, params[0].dtype)
        torch._foreach_copy_(params, new.unbind())

    def _orthogonal_update(
        self, passes: ElementPasses, old: Tensor, grads: list[Tensor], taken: Tensor | bool
    ) -> Tensor:
        outputs = _stack(grads)
        passes.sum_squares(old.unbind(), outputs.unbind())
        passes.accumulate(taken)
        passes.apply(self._prepared["network"], self._gains)
        return self.binding.rule._orthogonalised(outputs).contiguous()

    def _plain_update(self, piece: _Piece, params: Tensor, grads: list[Tensor], taken: Tensor | bool) -> Tensor:
        leading, descent = self._count.shape, self.binding.rule._descent
        state = {
            name: [self._view(piece, each) for each in entries] if name in ("mu", "nu") else entries
            for name, entries in piece.state.items()
        }
        old = {name: torch.stack(entries) for name, entries in state.items()}
        if "mu" in state:
            # Adam acts on each element alone, so its count need only broadcast.
            counts = old["count"].view(*old["count"].shape, *[1] * (params.ndim - old["count"].ndim))
            direction, new = descent({}, _stack(grads), params, old | {"count": counts})
        else:
            for _ in leading:
                descent = torch.func.vmap(descent)
            prepared: Any = {
                key: value.unflatten(0, leading) if leading else value for key, value in self._prepared.items()
            }
            direction, new = torch.func.vmap(descent, (None, 0, 0, 0))(prepared, _stack(grads), params, old)
        is_last = piece.part is None or piece.part.stop == piece.state["mu"][0].shape[len(leading)]
        for name, entries in state.items():
            if is_last or name != "count":
                torch._foreach_copy_(entries, chosen(taken, new[name].reshape(old[name].shape), old[name]).unbind())
        return -direction

    def _rounded(self, piece: _Piece, values: Tensor, dtype: torch.dtype) -> Tensor:
        shape = values.shape[1 + self._count.ndim :]
        first = 0 if piece.part is None else piece.part.start * shape[1:].numel() & 0xFFFF
        index = torch.arange(first, first + shape.numel(), dtype=torch.int32, device=values.device).view(shape)
        count = self._count.view(self._count.shape + (1,) * len(shape))
        drawn = _rounding.draws(index.expand(values.shape[1:]), count)
        return _rounding.round_with_draws(values, dtype, drawn)


def _stack(tensors: list[Tensor]) -> Tensor:
    """Contiguous float32, whatever their strides and dtypes."""
    stack = tensors[0].new_empty((len(tensors), *tensors[0].shape), dtype=torch.float32)
    torch._foreach_copy_(stack.unbind(), tensors)
    return stack
