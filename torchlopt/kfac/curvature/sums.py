"""`Sums`: what the backward passes since the last step have measured, and how passes and ranks combine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchlopt._distributed import Ranks
from torchlopt.kfac.blocks.base import INPUT, Block, Tensors, add_into, diagonals
from torchlopt.kfac.capture.layer_grads import LayerGrads
from torchlopt.kfac.curvature.linearisation import Linearisation
from torchlopt.linalg import mirror


@dataclass
class Sums:
    """The measurements of any number of passes.

    Attributes:
        blocks: By the block's position. The input's sums are totals, and the probes' are means over the passes.
        loss_scale: The mean over the passes of the sum of all terms' coefficients, which is 1 for a mean loss.
            It is a tensor where reading it would wait for a device.
        weight: The total weight of the passes, or 0 if there are none.
        terms: How many terms the passes' losses had in all, as a number or a tensor.
        count: How many passes there were. The probes of each must differ.
        linearisations: For the adaptive modes, each with the weight of its pass.
        kept: The layers' gradients for EKFAC, by the block's position, each with its share in the mean.
    """

    blocks: dict[int, Tensors] = field(default_factory=dict)
    loss_scale: Any = 0.0
    weight: float = 0.0
    terms: Any = 0.0
    count: int = 0
    linearisations: list[tuple[Linearisation, float]] = field(default_factory=list)
    kept: list[tuple[int, LayerGrads, float]] = field(default_factory=list)

    def complete(self) -> None:
        """Fill in the halves of the symmetric matrices that measuring left out."""
        for sums in self.blocks.values():
            for name, value in sums.items():
                if value.ndim == 3 and name != "D":
                    mirror(value)

    def absorb(self, other: "Sums") -> None:
        """Take in further passes. `other` is used up."""
        if not other.weight:
            return
        self.weight += other.weight
        share = other.weight / self.weight
        self.scale(1 - share)
        other.scale(share)
        for index, sums in other.blocks.items():
            add_into(self.blocks.setdefault(index, {}), sums)
        self.loss_scale += other.loss_scale
        self.terms += other.terms
        self.count += other.count
        self.linearisations += other.linearisations
        self.kept += other.kept

    def scale(self, factor: float) -> None:
        """Make these the sums of a loss that is `factor` times as large."""
        if factor == 1:
            return
        for sums in self.blocks.values():
            for name, value in sums.items():
                if not name.startswith(INPUT):
                    value.mul_(factor)
        self.loss_scale *= factor
        self.kept = [(index, grads, share * factor) for index, grads, share in self.kept]

    def join_ranks(self, ranks: Ranks, blocks: Sequence[Block], likes: Mapping[str, Tensor]) -> None:
        """Absorb the other ranks' sums. `likes` give each parameter's working dtype and device."""
        if ranks.size == 1:
            return
        places = [(index, *item) for index, block in enumerate(blocks) for item in block.sum_shapes().items()]
        present = [name in self.blocks.get(index, ()) for index, name, _ in places]
        own = [self.weight, self.weight * float(self.loss_scale), float(self.terms), *present]
        weight, loss_scale, self.terms, *anywhere = ranks.table(own, next(iter(likes.values())).device).sum(0).tolist()
        if not weight:
            return
        self.scale(self.weight / weight)
        self.weight, self.loss_scale = weight, loss_scale / weight
        shared = []
        for (index, name, shape), count in zip(places, anywhere, strict=True):
            if count:
                sums = self.blocks.setdefault(index, {})
                if name not in sums:
                    sums[name] = likes[blocks[index].layer.lead.key].new_zeros(shape)
                shared.append(sums[name])
        ranks.sum_(shared)

    def are_finite(self, *others: Tensor) -> bool:
        """Whether no sum holds a NaN or an infinity, and none of the `others`, in one read."""
        # A matrix of sums of products is finite if its diagonal is.
        totals = [diagonals(name, value).sum() for sums in self.blocks.values() for name, value in sums.items()]
        totals += others
        return not totals or bool(torch.stack([total.to(totals[0]) for total in totals]).isfinite().all())
