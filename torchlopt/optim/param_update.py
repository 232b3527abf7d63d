"""Adding finished updates to the parameters, piece by piece."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from torchlopt import _cuda_graph
from torchlopt._distributed import is_sharded
from torchlopt.optim.step_sizes import StepSizes
from torchlopt.transform.pieces import Piece, PieceLayout, cut_into_pieces


class ParamUpdate:
    """`param += lr * (update - weight_decay * param)`, rounded once, and stochastically in half precision.

    At `lr` 0, or if the step is refused, a parameter keeps its bits. An entry that is not finite is not decayed.
    """

    def __init__(self, params: Mapping[str, Tensor], sizes: StepSizes) -> None:
        self._params, self._sizes, self._layouts = params, sizes, cut_into_pieces(params)
        self._sharded = list(filter(is_sharded, params.values()))
        row_of = dict(zip(params, sizes.rows, strict=True))
        rows = {layout: [row_of[key] for key in layout.keys] for layout in self._layouts}
        self._rows = {layout: (set(own), layout.upload(own)) for layout, own in rows.items()}

    def pieces(self, updates: Mapping[str, Tensor]) -> Iterator[Piece]:
        """`updates`, cut as the parameters are."""
        return (Piece(layout, updates) for layout in self._layouts)

    def apply_(self, pieces: Iterable[Piece], count: Tensor | int, verdict: Tensor | None = None) -> None:
        """Step the parameters, unless `verdict` is false. `count` is the step's number, for the rounding."""
        numbers = self._sizes.on_host()
        for piece in pieces:
            lr, weight_decay = (self._setting(piece.layout, numbers, column) for column in range(2))
            if isinstance(lr, Tensor) or lr != 0:
                self._apply_to_piece_(piece, lr, weight_decay, count, verdict)
            piece.free()
        # Writing to a shard does not tell autograd that its DTensor has changed.
        torch.autograd.graph.increment_version(self._sharded)

    def _setting(self, layout: PieceLayout, numbers: list[float | None], column: int) -> Tensor | float:
        """One number where the host knows one that serves the whole piece, and otherwise what the table holds."""
        rows, row_of_each = self._rows[layout]
        known = {numbers[2 * row + column] for row in rows}
        if len(known) == 1 and (number := known.pop()) is not None:
            return number
        values = _cuda_graph.to_device(self._sizes.table[:, column], layout.device, layout.working_dtype)
        return values[min(rows)] if len(rows) == 1 else layout.column(values.index_select(0, row_of_each))

    def _apply_to_piece_(
        self, piece: Piece, lr: Tensor | float, decay: Tensor | float, count: Tensor | int, verdict: Tensor | None
    ) -> None:
        layout, params = piece.layout, piece.layout.select(self._params)
        if isinstance(decay, Tensor) or decay:
            piece.scratch().sub_(layout.gather(params)[0].nan_to_num_(0, 0, 0).mul_(decay))
        if isinstance(lr, Tensor) or lr != 1:
            piece.scratch().mul_(lr)
        rests = None if verdict is None else ~_cuda_graph.to_device(verdict, layout.device)
        if isinstance(lr, Tensor):
            rests = lr == 0 if rests is None else rests | (lr == 0)
        if rests is not None:
            # The one number whose addition changes no bit.
            piece.scratch().masked_fill_(rests, -0.0)
        # Multi-tensor operations refuse to write to a negated view.
        is_negated = any(map(Tensor.is_neg, params))
        if layout.dtype is layout.working_dtype and not is_negated:
            torch._foreach_add_(params, piece.widened())
            return
        stepped, views = layout.gather(params)
        torch._foreach_add_(views, piece.widened())
        piece.free()
        if layout.dtype is not layout.working_dtype:
            layout.round_(stepped, layout.dtype, count)
        if is_negated:
            for param, view in zip(params, views, strict=True):
                # A copy between float32 and float16 ignores the negation.
                param.copy_(view.to(param.dtype))
        else:
            torch._foreach_copy_(params, views)
