"""Blocks made from the gradients of single examples."""

import math

from torch import Tensor

from torchlopt.kfac.blocks.base import Block, BlockState, Decomposition, Shapes, Tensors, add_into
from torchlopt.kfac.capture.layer_grads import LayerGrads
from torchlopt.linalg import half_gram


class Diagonal(Block):
    """The block's diagonal D. The step is `gradient / (D + damping)`, with nothing cached."""

    def state_shapes(self) -> Shapes:
        return {"D": self.layer.shape}

    def measure(self, grads: LayerGrads, sums: Tensors) -> None:
        add_into(sums, {"D": grads.squared_gradients()})

    def precondition(self, state: BlockState, matrices: Tensor, damping: float) -> Tensor:
        return matrices / (state["D"] + damping)

    def multiply(self, state: BlockState, matrices: Tensor) -> Tensor:
        return state["D"] * matrices


class Full(Block):
    """The whole block M, for layers of at most `max_factor_size` elements."""

    def state_shapes(self) -> Shapes:
        return {**self.sum_shapes(), "M_inverse": self.sum_shapes()["M"]}

    def sum_shapes(self) -> Shapes:
        size = math.prod(self.layer.shape)
        if size > self.max_factor_size:
            raise ValueError(
                f"A Full block for {self.name} would have {size} rows, and max_factor_size is {self.max_factor_size}. "
                f"Give the tag {self.layer.tag!r} another block class, or raise max_factor_size."
            )
        return {"M": (1, size, size)}

    def measure(self, grads: LayerGrads, sums: Tensors) -> None:
        for stack in grads.example_gradients():
            sums["M"] = half_gram(stack.flatten(1).unsqueeze(0), sums.get("M"))

    def refresh(self, state: BlockState, damping: float) -> tuple[Tensors, list[Decomposition]]:
        return {}, [Decomposition(state["M"], state["M"].new_full((1,), damping), ("M_inverse",))]

    def precondition(self, state: BlockState, matrices: Tensor, damping: float) -> Tensor:
        return (state["M_inverse"][0] @ matrices.flatten()).view(self.layer.shape)

    def multiply(self, state: BlockState, matrices: Tensor) -> Tensor:
        return (state["M"][0] @ matrices.flatten()).view(self.layer.shape)
