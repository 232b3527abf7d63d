"""`FittedBlock`: one layer's share of a fitted curvature, with its eigenvalues and its basis."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from torchlopt.kfac.blocks import EKFAC, Block, Kronecker
from torchlopt.kfac.blocks.base import BlockState, Tensors
from torchlopt.kfac.blocks.eigenbasis import Eigenbasis
from torchlopt.kfac.capture.layers import Layer
from torchlopt.kfac.curvature.inversion import in_float64


@dataclass
class FittedBlock:
    """`factors` hold "A" and "G", or "D", or "M". Beside "A" and "G", EKFAC has "scales" and their basis."""

    layer: Layer
    factors: Tensors

    @classmethod
    def of(cls, block: Block, state: BlockState, layer: Layer, copy: bool) -> "FittedBlock":
        """What `block` has measured."""
        factors = {name: state[name] for name in "DM" if name in state}
        if isinstance(block, Kronecker):
            factors = block.whole_factors(state)
        if isinstance(block, EKFAC) and state["scales_weight"]:
            factors |= {name: state[name] for name in ("scales", "A_vectors", "G_vectors") if name in state}
        return cls(layer, {name: value.clone() if copy else value for name, value in factors.items()})

    @property
    def like(self) -> Tensor:
        """A tensor with its dtype and device."""
        return next(iter(self.factors.values()))

    @property
    def basis(self) -> Eigenbasis:
        """That of a full block takes the layer's matrices as one column."""
        entries = self._spectra
        if "M" in self.factors:
            return Eigenbasis(entries["M_vectors"], None, entries["M_values"].unsqueeze(2))
        return Eigenbasis.of(self.layer, entries, entries.get("scales", entries.get("D")))

    def is_singular(self) -> bool:
        """Whether an eigenvalue is 0, to the rounding of the factor that it comes from."""
        spectra = [each for name, each in self._spectra.items() if name.endswith(("_values", "D", "scales"))]
        rounding = torch.finfo(self.like.dtype).eps if "D" not in self.factors else 0
        return any(bool((each <= rounding * each.amax(-1, keepdim=True)).any()) for each in spectra if each.numel())

    @functools.cached_property
    def _spectra(self) -> Tensors:
        if self.factors.keys() & {"D", "scales"}:
            return self.factors
        found = {}
        for name in self.factors.keys() & {"A", "G", "M"}:
            found[f"{name}_values"] = factor = self.factors[name]
            if factor.ndim == 3:
                # In float32 the solver may not converge on a factor of low rank.
                values, vectors = torch.linalg.eigh(in_float64(factor))
                found |= {f"{name}_values": values.clamp_min(0).to(factor), f"{name}_vectors": vectors.to(factor)}
        return found
