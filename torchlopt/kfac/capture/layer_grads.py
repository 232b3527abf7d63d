"""What one probe shows of one layer, and the gradients of single examples that follow from it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchlopt.kfac.capture.calls import Call, MatrixCall, ScaleCall
from torchlopt.kfac.capture.layers import Layer

_CHUNK_ELEMENTS = 2**22


class LayerGrads(NamedTuple):
    """The probe's gradient d at the output of each call. Where no call was seen, its gradient for the layer."""

    layer: Layer
    outputs: dict[Call, Tensor]
    gradient: Tensor | None
    batch_size: int

    def matrix_calls(self) -> Iterator[tuple[MatrixCall, Tensor]]:
        """The calls that apply the layer's weight to rows."""
        for call, d in self.outputs.items():
            if isinstance(call, MatrixCall) and self.layer.weight is not None:
                yield call, d

    def whole_gradients(self) -> Iterator[Tensor]:
        """What `matrix_calls` leaves out, as stacks of gradients in the layer's shape."""
        if self.gradient is not None:
            yield self.gradient.unsqueeze(0)
        if self.layer.tag != "scale_and_shift":
            return
        by_count = defaultdict(list)
        for call, d in self.outputs.items():
            columns = []
            if self.layer.weight and isinstance(call, ScaleCall):
                columns.append(call.scale_gradients(d, self.batch_size))
            if self.layer.bias:
                columns.append(call.shift_gradients(d, self.batch_size) * (call.use.bias == self.layer.bias))
            by_count[len(columns[0])].append(torch.stack(columns, -1).unsqueeze(1))
        yield from (sum(stacks[1:], stacks[0]) for stacks in by_count.values())

    def row_pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Rows (examples, positions, groups, size) for both sides of the layer. Their products are its gradient.

        Calls on equally many examples are taken to be on the same ones, and become more positions.
        """
        by_count = defaultdict(list)
        for call, d in self.matrix_calls():
            a = call.input_rows(d.dtype)
            if (value := appended_to(call, self.layer)) is not None:
                a = F.pad(a, (0, 1), value=value)
            pair = [call.by_example(rows, self.batch_size) for rows in (call.output_rows(d), a)]
            by_count[len(pair[0])].append(pair[::-1] if call.use.transposed else pair)
        for pairs in by_count.values():
            left, right = pairs[0] if len(pairs) == 1 else (torch.cat(side, 1) for side in zip(*pairs, strict=True))
            yield left, right

    def example_gradients(self) -> Iterator[Tensor]:
        """The gradients of single examples, in stacks of bounded size."""
        yield from self.whole_gradients()
        for pair in self.row_pairs():
            yield from _products(*pair)

    def squared_gradients(self, rotate: Callable[[int, Tensor], Tensor] = lambda side, rows: rows) -> Tensor:
        """The sum over examples of their squared gradients. `rotate(side, rows)` changes the basis of one side."""
        squares = []
        for stack in self.whole_gradients():
            stack = rotate(1, stack.transpose(1, 2)).permute(0, 3, 2, 1)
            squares.append(rotate(0, stack).permute(0, 2, 3, 1).square().sum(0))
        for pair in self.row_pairs():
            left, right = (rotate(side, rows) for side, rows in enumerate(pair))
            if left.shape[1] == 1:
                squares.append(torch.einsum("ntgi,ntgj->gij", left.square(), right.square()))
            else:
                squares.append(torch.as_tensor(sum(stack.square_().sum(0) for stack in _products(left, right))))
        return sum(squares[1:], squares[0]).contiguous()


def appended_to(call: Call, layer: Layer) -> int | None:
    """The input that stands for the layer's bias: 1, or 0 in a call that does not train it. None with no bias."""
    return None if layer.bias is None else int(call.use.bias == layer.bias)


def _products(left: Tensor, right: Tensor) -> Iterator[Tensor]:
    examples = max(1, _CHUNK_ELEMENTS // (left.shape[2:].numel() * right.shape[3]))
    for pair in zip(left.split(examples), right.split(examples), strict=True):
        yield torch.einsum("ntgi,ntgj->ngij", *pair)
