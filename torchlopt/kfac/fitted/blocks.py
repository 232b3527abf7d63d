"""`FittedBlock`: one layer's share of a fitted curvature, with its eigenvalues and its basis."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torchlopt._distributed import ALONE
from torchlopt.kfac.blocks import EKFAC, Block, Kronecker
from torchlopt.kfac.blocks.base import BlockState, Decomposition, Tensors
from torchlopt.kfac.blocks.eigenbasis import Eigenbasis
from torchlopt.kfac.capture.layers import Layer
from torchlopt.kfac.curvature.inversion import decompose


@dataclass
class FittedBlock:
    """`factors` hold "A" and "G", or "D", or "M". Beside "A" and "G", EKFAC has "scales" and their basis.

    `basis` and `is_singular` read the `spectra`, which `diagonalise` fills.
    """

    layer: Layer
    factors: Tensors
    spectra: Tensors = field(default_factory=dict)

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
        entries = self.spectra
        if "M" in self.factors:
            return Eigenbasis(entries["M_vectors"], None, entries["M_values"].unsqueeze(2))
        return Eigenbasis.of(self.layer, entries, entries.get("scales", entries.get("D")))

    def is_singular(self) -> bool:
        """Whether an eigenvalue is 0, to the rounding of the factor that it comes from."""
        spectra = [each for name, each in self.spectra.items() if name.endswith(("_values", "D", "scales"))]
        rounding = torch.finfo(self.like.dtype).eps if "D" not in self.factors else 0
        return any(bool((each <= rounding * each.amax(-1, keepdim=True)).any()) for each in spectra if each.numel())


def diagonalise(blocks: Sequence[FittedBlock]) -> None:
    """Fill the `spectra` of `blocks`. Factors of equal size are decomposed together."""
    wanted = []
    for block in blocks:
        if block.factors.keys() & {"D", "scales"}:
            block.spectra = block.factors
            continue
        for name in sorted(block.factors.keys() & {"A", "G", "M"}):
            block.spectra[f"{name}_values"] = factor = block.factors[name]
            if factor.ndim == 3:
                wanted.append((block, Decomposition(factor, None, (f"{name}_values", f"{name}_vectors"))))
    # Float32 would take half the time, and make an inverse product about a hundred times less accurate.
    results = decompose([job for _, job in wanted], ALONE, precise=True)
    for (block, job), found in zip(wanted, results, strict=True):
        if found is None:
            raise torch.linalg.LinAlgError(f"A factor of {block.layer.lead.key!r} could not be diagonalised.")
        block.spectra.update(zip(job.into, found, strict=True))
