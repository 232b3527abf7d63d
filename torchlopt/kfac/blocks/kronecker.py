"""Kronecker-factored blocks. A factor is a stack of matrices, one for each group, or of their diagonals."""

import functools
from typing import Any

import torch
from torch import Tensor

from torchlopt.kfac.blocks.base import INPUT, Block, BlockState, Decomposition, Shapes, Tensors, add_into, diagonals
from torchlopt.kfac.blocks.eigenbasis import Eigenbasis
from torchlopt.kfac.capture.calls import Call, MatrixCall, Total, in_pieces, second_moments
from torchlopt.kfac.capture.layer_grads import LayerGrads, appended_to
from torchlopt.linalg import product

# The sums of a tied layer's transposed uses, whose inputs lie on the other side.
_SWAPPED = "swapped_"


class Kronecker(Block):
    """block @ V = G V A, with A the mean of a a^T over all rows of the input, and G the sum of d d^T.

    The damping is split between the factors by their mean eigenvalues. With `use_exact_inverses` it is added to the
    products of their eigenvalues instead. A side of more than `max_factor_size` features keeps only its diagonal.
    """

    def describe(self) -> str:
        def side(name: str) -> str:
            pieces, size = self.pieces[name], self._size[name]
            return f"diag({size})" if self._diagonal[name] else f"{pieces}*" * (pieces > 1) + str(size // pieces)

        groups = self.layer.shape[0]
        return f"{super().describe()} {' x '.join(map(side, self.layer.sides))}" + f", {groups} groups" * (groups > 1)

    @functools.cached_property
    def pieces(self) -> dict[str, int]:
        """How many diagonal blocks each factor has."""
        return dict.fromkeys("AG", 1)

    @property
    def is_dense(self) -> bool:
        """Whether neither factor is only a diagonal."""
        return not any(self._diagonal.values())

    def state_shapes(self) -> Shapes:
        shapes = {name: self._shape(name) for name in "AG"}
        if not self._in_eigenbasis:
            return shapes | {f"{name}_inverse": shape for name, shape in shapes.items()}
        values = {f"{name}_values": shape[:2] for name, shape in shapes.items()}
        return shapes | values | {f"{name}_vectors": shape for name, shape in shapes.items() if len(shape) == 3}

    def sum_shapes(self) -> Shapes:
        shapes: Shapes = {}
        for kind, (inputs, outputs) in [("", ("A", "G")), (_SWAPPED, ("G", "A"))][: 1 + self.layer.tied]:
            shapes |= {
                f"{INPUT}{kind}A": self._shape(inputs),
                f"{INPUT}{kind}rows": (),
                f"{kind}G": self._shape(outputs),
            }
        return shapes

    def measure_inputs(self, grads: LayerGrads, sums: Tensors) -> None:
        for call, d in grads.matrix_calls():
            kind, (side, _) = self._kind(call)
            name = f"{INPUT}{kind}A"
            sums[name], rows = self._input_sum(call, d.dtype, side, grads.batch_size, sums.get(name))
            rows = rows.to(d.dtype) if isinstance(rows, Tensor) else d.new_full((), rows)
            add_into(sums, {f"{INPUT}{kind}rows": rows})

    def measure(self, grads: LayerGrads, sums: Tensors) -> None:
        for call, d in grads.matrix_calls():
            kind, (_, side) = self._kind(call)
            sums[f"{kind}G"] = self._output_sum(call, d, side, grads.batch_size, sums.get(f"{kind}G"))
        for stack in grads.whole_gradients():
            # With no rows to go by, the factors are the two partial traces of the gradients' outer products.
            stack = stack.mT if self.layer.transposed else stack
            outputs, inputs = stack.permute(0, 3, 1, 2).flatten(0, 1), stack.transpose(1, 2).flatten(0, 1)
            found = {f"{INPUT}A": self._moments(inputs, "A"), "G": self._moments(outputs, "G")}
            add_into(sums, found | {f"{INPUT}rows": self._traces(found["G"]).mean()})

    def statistics(self, sums: Tensors) -> Tensors:
        uses = []
        for kind in ("", _SWAPPED):
            if f"{kind}G" in sums:
                inputs = sums[f"{INPUT}{kind}A"].div_(_nonzero(sums[f"{INPUT}{kind}rows"]))
                uses.append((inputs, sums[f"{kind}G"]) if kind else (sums[f"{kind}G"], inputs))
        if not self.layer.tied:
            return dict(zip("GA", uses[0], strict=True))
        # This keeps both partial traces of the sum over the uses.
        first = functools.reduce(torch.add, (_scaled(p, self._traces(q)) for p, q in uses))
        second = functools.reduce(torch.add, (_scaled(q, self._traces(p)) for p, q in uses))
        return {"G": first, "A": _scaled(second, 1 / _nonzero(self._traces(first)))}

    def refresh(self, state: BlockState, damping: float) -> tuple[Tensors, list[Decomposition]]:
        known, wanted = {}, []
        if self._in_eigenbasis:
            for name in "AG":
                if self._diagonal[name]:
                    known[f"{name}_values"] = state[name].clone()
                else:
                    wanted.append(Decomposition(state[name], None, (f"{name}_values", f"{name}_vectors")))
            return known, wanted
        for name, (factor, shift) in self._damped_factors(state, damping).items():
            if self._diagonal[name]:
                known[f"{name}_inverse"] = 1 / (factor + shift[:, None])
            else:
                wanted.append(Decomposition(factor, shift, (f"{name}_inverse",)))
        return known, wanted

    def precondition(self, state: BlockState, matrices: Tensor, damping: float) -> Tensor:
        if not self._in_eigenbasis:
            return _between(matrices, *(state[f"{name}_inverse"] for name in self.layer.sides))
        return self._eigenbasis(state).multiply(matrices, lambda values: 1 / (values + damping))

    def multiply(self, state: BlockState, matrices: Tensor) -> Tensor:
        return _between(matrices, *(state[name] for name in self.layer.sides))

    def whole_factors(self, state: BlockState) -> dict[str, Tensor]:
        """A and G, each with a matrix or a diagonal for each group, in the size of the layer's matrices."""
        return {name: state[name] for name in "AG"}

    @property
    def _in_eigenbasis(self) -> bool:
        return self.use_exact_inverses

    @functools.cached_property
    def _size(self) -> dict[str, int]:
        return dict(zip(self.layer.sides, self.layer.shape[1:], strict=True))

    @functools.cached_property
    def _diagonal(self) -> dict[str, bool]:
        sizes = zip(self.layer.sides, self.layer.part_shapes()[0][1:], strict=True)
        diagonal = {name: size > self.max_factor_size for name, size in sizes}
        return diagonal | {"A": diagonal["A"] or self.layer.tag == "embedding"}

    def _shape(self, name: str) -> tuple[int, ...]:
        width = self._size[name] // self.pieces[name]
        return (self.layer.shape[0] * self.pieces[name], *[width] * (1 if self._diagonal[name] else 2))

    def _kind(self, call: Call) -> tuple[str, tuple[str, str]]:
        """The prefix of a call's sums, and the factors that its inputs and its outputs feed."""
        return ("", ("A", "G")) if call.use.transposed == self.layer.transposed else (_SWAPPED, ("G", "A"))

    def _input_sum(
        self, call: MatrixCall, dtype: torch.dtype, side: str, batch_size: int, total: Total
    ) -> tuple[Tensor, Any]:
        return call.input_sum(dtype, self._diagonal[side], appended_to(call, self.layer), 1, total), call.count_rows()

    def _output_sum(self, call: MatrixCall, d: Tensor, side: str, batch_size: int, total: Total) -> Tensor:
        return call.output_sum(d, self._diagonal[side], self.pieces[side], total)

    def _moments(self, rows: Tensor, side: str) -> Tensor:
        return second_moments(in_pieces(rows[..., : self._size[side]], self.pieces[side]), self._diagonal[side])

    def _traces(self, factor: Tensor) -> Tensor:
        """One for each of the layer's groups."""
        return diagonals("A", factor).sum(1).view(self.layer.shape[0], -1).sum(1)

    def _damped_factors(self, state: BlockState, damping: float) -> dict[str, tuple[Tensor, Tensor]]:
        """For each side, a factor and a shift of its diagonal, whose inverses precondition."""
        means = {name: self._traces(state[name]) / self._size[name] for name in "AG"}
        for scalar, other in ("AG", "GA"):
            if self._size[scalar] == 1:
                ones = torch.ones_like(means[scalar])
                return {
                    scalar: (torch.zeros_like(state[scalar]), ones),
                    other: (_scaled(state[other], means[scalar]), damping * ones),
                }
        alive = (means["A"] > 0) & (means["G"] > 0)
        pi = torch.where(alive, means["A"].sqrt() / means["G"].sqrt(), 1)
        factors = {name: _scaled(state[name], alive) for name in "AG"}
        return {"A": (factors["A"], damping**0.5 * pi), "G": (factors["G"], damping**0.5 / pi)}

    def _eigenbasis(self, state: BlockState) -> Eigenbasis:
        # EKFAC has no diagonal yet in a basis that changed on a step with no curvature update.
        scales = state["scales"] if state.get("scales_weight") else None
        return Eigenbasis.of(self.layer, state, scales)


class KroneckerReduce(Kronecker):
    """For models that pool over positions: each example is one row, with a averaged and d summed over positions."""

    def _input_sum(
        self, call: MatrixCall, dtype: torch.dtype, side: str, batch_size: int, total: Total
    ) -> tuple[Tensor, Any]:
        rows = call.by_example(call.input_rows(dtype), batch_size)
        count: Tensor | int
        if call.row_mask is None:
            means, count = rows.mean(1), len(rows)
        else:
            positions = call.by_example(call.row_mask, batch_size).sum(1)
            means, count = rows.sum(1) / _nonzero(positions)[:, None, None], positions.count_nonzero()
        return second_moments(means, self._diagonal[side], total, appended_to(call, self.layer), count), count

    def _output_sum(self, call: MatrixCall, d: Tensor, side: str, batch_size: int, total: Total) -> Tensor:
        return second_moments(call.by_example(call.output_rows(d), batch_size).sum(1), self._diagonal[side], total)


def _between(matrices: Tensor, left: Tensor, right: Tensor) -> Tensor:
    matrices = product(left, matrices) if left.ndim == 3 else left[:, :, None] * matrices
    return product(matrices, right) if right.ndim == 3 else matrices * right[:, None, :]


def _scaled(factor: Tensor, by_group: Tensor) -> Tensor:
    return (factor.reshape(len(by_group), -1) * by_group[:, None]).view(factor.shape)


def _nonzero(divisor: Tensor) -> Tensor:
    return torch.where(divisor == 0, 1, divisor)
