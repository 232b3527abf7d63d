"""What one probe shows of one layer, and the gradients of single examples that follow from it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchlopt.kfac.capture.calls import Call, MatrixCall, ScaleCall, Total, added
from torchlopt.kfac.capture.layers import Layer
from torchlopt.linalg import product

# On a CPU a stack of gradients should stay in the cache.
_CHUNK_ELEMENTS, _CPU_CHUNK_ELEMENTS = 2**22, 2**18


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
            pair = call.example_rows(d, appended_to(call, self.layer), self.batch_size)
            by_count[len(pair[0])].append(pair[::-1] if call.use.transposed else pair)
        for pairs in by_count.values():
            left, right = pairs[0] if len(pairs) == 1 else (torch.cat(side, 1) for side in zip(*pairs, strict=True))
            yield left, right

    def example_gradients(self) -> Iterator[Tensor]:
        """The gradients of single examples, in stacks of bounded size."""
        yield from self.whole_gradients()
        for pair in self.row_pairs():
            yield from _products(*pair)

    def squared_gradients(self, bases: Sequence[Tensor | None] = (None, None)) -> Tensor:
        """The sum over examples of their squared gradients, in a basis for each side. None leaves a side as it is."""
        total = None
        for stack in self.whole_gradients():
            total = _plus_squares(total, _in_bases(stack, *bases))
        for pair in self.row_pairs():
            positions, late = pair[0].shape[1], list(bases)
            rows = list(pair)
            for side in range(2):
                # With many positions, an example's gradient is smaller than its rows, and so cheaper to rotate.
                if positions == 1 or 2 * positions <= pair[1 - side].shape[3]:
                    rows[side], late[side] = _rotated(pair[side], bases[side]), None
            if positions == 1:
                left, right = (each[:, 0].square().transpose(0, 1) for each in rows)
                total = added(total, product(left.mT, right))
                continue
            for stack in _products(*rows):
                total = _plus_squares(total, _in_bases(stack, *late))
        assert total is not None
        return total.contiguous()


def appended_to(call: Call, layer: Layer) -> int | None:
    """The input that stands for the layer's bias: 1, or 0 in a call that does not train it. None with no bias."""
    return None if layer.bias is None else int(call.use.bias == layer.bias)


def _products(left: Tensor, right: Tensor) -> Iterator[Tensor]:
    most = _CPU_CHUNK_ELEMENTS * torch.get_num_threads() if left.is_cpu else _CHUNK_ELEMENTS
    examples = max(1, most // (left.shape[2:].numel() * right.shape[3]))
    for first, second in zip(left.split(examples), right.split(examples), strict=True):
        products = product(first.permute(0, 2, 3, 1).flatten(0, 1), second.transpose(1, 2).flatten(0, 1))
        yield products.unflatten(0, (len(first), first.shape[2]))


def _rotated(rows: Tensor, basis: Tensor | None) -> Tensor:
    """Rows are (examples, positions, groups, size)."""
    if basis is None:
        return rows
    return product(rows.flatten(0, 1).transpose(0, 1), basis).transpose(0, 1).unflatten(0, rows.shape[:2])


def _in_bases(stack: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    stack = _rotated(stack.transpose(1, 2), right).permute(0, 3, 2, 1)
    return _rotated(stack, left).permute(0, 2, 3, 1)


def _plus_squares(total: Total, stack: Tensor) -> Tensor:
    if total is not None and len(stack) == 1:
        return total.addcmul_(stack[0], stack[0])
    return added(total, stack.square().sum(0))
