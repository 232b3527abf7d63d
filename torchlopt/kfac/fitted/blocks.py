"""`FittedBlock`: one layer's share of a fitted curvature, with its eigenvalues and its basis."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchlopt.kfac.blocks import EKFAC, Block, Kronecker
from torchlopt.kfac.blocks.base import BlockState, Tensors
from torchlopt.kfac.capture.layers import Layer


@dataclass
class FittedBlock:
    """`factors` hold "A" and "G", or "D", or "M". Beside "A" and "G", EKFAC has "scales" and their basis."""

    layer: Layer
    factors: Tensors

    @classmethod
    def of(cls, block: Block, state: BlockState, layer: Layer) -> "FittedBlock":
        """A copy of what `block` has measured."""
        factors = {name: state[name] for name in "DM" if name in state}
        if isinstance(block, Kronecker):
            factors = block.whole_factors(state)
        if isinstance(block, EKFAC) and state["scales_weight"]:
            factors |= {name: state[name] for name in ("scales", "A_vectors", "G_vectors") if name in state}
        return cls(layer, {name: value.clone() for name, value in factors.items()})

    @property
    def like(self) -> Tensor:
        """A tensor with its dtype and device."""
        return next(iter(self.factors.values()))

    @property
    def eigenvalues(self) -> Tensor:
        """In the shape of the layer's matrices."""
        if "D" in self.factors or "scales" in self.factors:
            return self.factors.get("scales", self.like)
        if "M" in self.factors:
            return self._decomposed["M"][0].view(self.layer.shape)
        left, right = (self._decomposed[name][0] for name in self._sides)
        return left[:, :, None] * right[:, None, :]

    def is_singular(self) -> bool:
        """Whether an eigenvalue is 0, to the rounding of the factor that it comes from."""
        is_decomposed = not self.factors.keys() & {"D", "scales"}
        spectra = [values for values, _ in self._decomposed.values()] if is_decomposed else [self.eigenvalues]
        rounding = torch.finfo(self.like.dtype).eps if "D" not in self.factors else 0
        return any(
            bool((values <= rounding * values.amax(-1, keepdim=True)).any()) for values in spectra if values.numel()
        )

    def multiply(self, matrices: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function` of the block, which it applies to the eigenvalues, times `matrices`."""
        return self.rotated(self.rotated(matrices, into=True) * function(self.eigenvalues), into=False)

    def rotated(self, matrices: Tensor, into: bool) -> Tensor:
        """`matrices` in the basis of the eigenvectors, or back from it."""
        if "M" in self.factors:
            (vectors,) = self._decomposed["M"][1]  # type: ignore[misc]
            return ((vectors.T if into else vectors) @ matrices.flatten()).view(self.layer.shape)
        left, right = (None, None) if "D" in self.factors else map(self._basis, self._sides)
        if left is not None:
            matrices = (left.mT if into else left) @ matrices
        return matrices if right is None else matrices @ (right if into else right.mT)

    @property
    def _sides(self) -> str:
        return "AG" if self.layer.transposed else "GA"

    def _basis(self, name: str) -> Tensor | None:
        return self.factors.get(f"{name}_vectors") if "scales" in self.factors else self._decomposed[name][1]

    @functools.cached_property
    def _decomposed(self) -> dict[str, tuple[Tensor, Tensor | None]]:
        return {name: _eigen(factor) for name, factor in self.factors.items() if name in ("A", "G", "M")}


def _eigen(factor: Tensor) -> tuple[Tensor, Tensor | None]:
    if factor.ndim == 2:
        return factor, None
    # In float32 the solver may not converge on a factor of low rank.
    values, vectors = torch.linalg.eigh((factor if factor.is_cuda else factor.cpu()).double())
    return values.clamp_min(0).to(factor), vectors.to(factor)
