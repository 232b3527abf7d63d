"""`Eigenbasis`: a block as its eigenvectors and eigenvalues, in which any function of it is cheap."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from torchlopt.kfac.capture.layers import Layer
from torchlopt.linalg import product


class Eigenbasis(NamedTuple):
    """block @ V = left @ (values * (left.T @ V @ right)) @ right.T for each group. None stands for the identity."""

    left: Tensor | None
    right: Tensor | None
    values: Tensor

    @classmethod
    def of(cls, layer: Layer, entries: Mapping[str, Tensor], values: Tensor | None = None) -> "Eigenbasis":
        """From the "_vectors" and "_values" of the Kronecker factors. EKFAC brings `values` of its own."""
        left, right = layer.sides
        if values is None:
            values = entries[f"{left}_values"][:, :, None] * entries[f"{right}_values"][:, None, :]
        return cls(entries.get(f"{left}_vectors"), entries.get(f"{right}_vectors"), values)

    def multiply(self, matrices: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function` of the block, which it applies to the eigenvalues, times `matrices`."""
        rotated = self.rotate(matrices.reshape(self.values.shape), into=True)
        return self.rotate(rotated * function(self.values), into=False)

    def rotate(self, matrices: Tensor, into: bool) -> Tensor:
        """`matrices` in the basis of the eigenvectors, or back from it."""
        if self.left is not None:
            matrices = product(self.left.mT if into else self.left, matrices)
        return matrices if self.right is None else product(matrices, self.right if into else self.right.mT)
