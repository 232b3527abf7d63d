"""Products with a stack of experts, (experts, rows, columns). Each expert is a dense layer of its own."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchlopt.kfac.capture import _autograd
from torchlopt.kfac.capture.calls import Call, MatrixCall
from torchlopt.kfac.capture.layers import Slot, Use

if TYPE_CHECKING:
    from torchlopt.kfac.capture.recording import Recording


class ExpertCall(MatrixCall):
    """One expert's part of a product. `pick` finds its outputs in the whole, and each row counts as an example."""

    def __init__(self, use: Use, output: Tensor, inputs: Tensor, pick: Callable[[Tensor], Tensor]) -> None:
        super().__init__(use, output)
        self._inputs, self._pick = inputs.detach(), pick

    def input_rows(self, dtype: torch.dtype) -> Tensor:
        rows = self._inputs.reshape(-1, 1, self._inputs.shape[-1])
        return (rows if self.counted is None else rows * self.counted[:, None, None]).to(dtype)

    def output_rows(self, d: Tensor) -> Tensor:
        own = self._pick(d)
        return own.reshape(-1, 1, own.shape[-1])

    def by_example(self, rows: Tensor, batch_size: int) -> Tensor:
        return rows.unsqueeze(1)

    def total_rows(self) -> int:
        return self._inputs.shape[:-1].numel()

    def reached_rows(self, d: Tensor) -> Tensor:
        return self.output_rows(d).any(2).flatten()


def expert_use(recording: "Recording", matrix: Tensor, transposed: bool) -> Use | None:
    """The use of `matrix`, if it is a view of one expert of a watched stack, as it lies or turned."""
    stack = _autograd.base_of(matrix)
    if stack is None or stack.ndim != 3 or (slot := recording.slot(stack)) is None or not stack.stride(0):
        return None
    number = (int(matrix.storage_offset()) - int(stack.storage_offset())) // stack.stride(0)
    expert = stack.detach()[number]
    for turned, view in enumerate((expert, expert.T)):
        if matrix.is_set_to(view):
            return Use("dense", Slot(slot.key, (number, number + 1)), None, transposed != turned)
    return None


def grouped_product(rec: "Recording", y: Tensor, input: Tensor, mat2: Tensor, offs: Any = None, **_: Any) -> list[Call]:
    """`torch._grouped_mm`, whose rows are sorted by expert. Reading where each expert's end waits for the device."""
    if input.ndim != 2 or offs is None:
        return batched_product(rec, y, input, mat2)
    stretches = [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    return [
        ExpertCall(use, y, input[stretches[number]], lambda d, rows=stretches[number]: d[rows])  # type: ignore[misc]
        for number, use in _uses(rec, mat2)
        if len(input[stretches[number]])
    ]


def batched_product(rec: "Recording", y: Tensor, input: Tensor, mat2: Tensor) -> list[Call]:
    """`input @ mat2`, where the experts may share their inputs."""
    if input.ndim < 2 or mat2.ndim != 3:
        return []
    inputs = input.detach().expand(*y.shape[:-1], -1)
    return _by_axis(rec, y, inputs, mat2, lambda d: d)


def einsum(rec: "Recording", y: Tensor, equation: Any, *operands: Any) -> list[Call]:
    """An `einsum` of a stack with one tensor that sums over one side of the experts, and over nothing else."""
    operands = operands[0] if len(operands) == 1 and not isinstance(operands[0], Tensor) else operands
    if not isinstance(equation, str) or len(operands) != 2 or "->" not in equation:
        return []
    given, _, result = equation.replace(" ", "").partition("->")
    pairs = list(zip(given.split(","), operands, strict=True))
    for (axes, stack), (own, x) in (pairs, pairs[::-1]):
        if stack.ndim != 3 or len(set(axes) - {"."}) != 3 or not rec.slot(stack):
            continue
        expert, summed, kept = (axes[place] for place in ((0, 1, 2) if axes[1] in own else (0, 2, 1)))
        rows = result.replace(expert, "").replace(kept, "")
        if {expert, kept} <= set(result) and sorted(own.replace(expert, "")) == sorted(rows + summed):
            inputs = torch.einsum(f"{own}->{expert * (expert in own)}{rows}{summed}", x.detach())
            inputs = inputs.reshape(len(stack) if expert in own else 1, -1, inputs.shape[-1]).expand(len(stack), -1, -1)
            order = f"{result}->{expert}{rows}{kept}"
            arrange = lambda d, order=order: torch.einsum(order, d)  # noqa: E731
            return _by_axis(rec, y, inputs, stack if summed == axes[1] else stack.mT, arrange, 0)
    return []


def _by_axis(
    rec: "Recording", y: Tensor, inputs: Tensor, stack: Tensor, arrange: Callable[[Tensor], Tensor], axis: int = -3
) -> list[Call]:
    def picker(number: int) -> Callable[[Tensor], Tensor]:
        return lambda d: arrange(d).select(axis, number)

    return [ExpertCall(use, y, inputs.select(axis, number), picker(number)) for number, use in _uses(rec, stack)]


def _uses(rec: "Recording", stack: Tensor) -> Iterator[tuple[int, Use]]:
    if stack.ndim == 3 and (rec.slot(stack) or rec.slot(_autograd.base_of(stack))):
        uses = (expert_use(rec, matrix, transposed=True) for matrix in stack.unbind())
        yield from ((number, use) for number, use in enumerate(uses) if use is not None)
