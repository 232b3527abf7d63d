"""Probes: tensors shaped like the outputs whose outer products add up to the losses' curvature."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.autograd.graph import GradientEdge

from torchlopt._precision import widen
from torchlopt.kfac.losses.base import Loss

ESTIMATION_MODES = (
    "fisher_gradients",
    "fisher_empirical",
    "fisher_exact",
    "fisher_curvature_prop",
    "ggn_exact",
    "ggn_curvature_prop",
)
MAX_EXACT_PROBES = 2**14


class Terms(NamedTuple):
    """A loss, the values of its outputs, and the coefficient c of each term.

    `gradient` is the objective's own at the outputs. It stands in for targets that were not given.
    """

    loss: Loss
    z: Tensor
    c: Tensor
    edge: GradientEdge
    gradient: Tensor | None = None

    @classmethod
    def of(cls, loss: Loss, scale: float, edge: GradientEdge, gradient: Tensor | None = None) -> "Terms":
        """The terms of `loss`, with `scale` times its weights."""
        z = widen(loss.outputs.detach())
        weight = loss.weight.to(z) if isinstance(loss.weight, Tensor) else z.new_full((), loss.weight)
        return cls(loss, z, weight * scale, edge, gradient)

    def total_weight(self) -> Tensor:
        """The sum of c over the terms, which is 1 for a mean."""
        return self.c.mean() * (self.z.numel() / self.loss._term_size())

    def effective_count(self) -> Tensor:
        """How many terms of equal weight would average out as much noise. Those of weight 0 do not count."""
        shares = self.c / self.c.mean()
        return (self.z.numel() / self.loss._term_size() / shares.square().mean()).nan_to_num(0)

    def multiply_factor(self, mode: str, vectors: Tensor) -> Tensor:
        """sqrt(c) * S @ vector, for each term."""
        multiply = self.loss.multiply_ggn_factor if mode.startswith("ggn") else self.loss.multiply_fisher_factor
        return self.c.sqrt() * multiply(self.z, vectors)

    def multiply_factor_transpose(self, mode: str, vectors: Tensor) -> Tensor:
        """sqrt(c) * S^T @ vector, for each term."""
        with torch.enable_grad():
            point = torch.zeros_like(self.z, requires_grad=True)
            return torch.autograd.grad(self.multiply_factor(mode, point), point, vectors)[0]


def is_exact(mode: str) -> bool:
    """Whether the mode takes one probe per output coordinate. The others take one in all."""
    return mode.endswith("exact")


def single_probe(mode: str, terms: Terms, key: Generator) -> Tensor:
    """One loss's part of the probe."""
    loss, z = terms.loss, terms.z
    if mode == "fisher_gradients":
        return terms.c.sqrt() * loss.gradient(z, loss.sample(z, key))
    if mode.endswith("curvature_prop"):
        signs = torch.randint(2, z.shape, generator=key, dtype=z.dtype, device=key.device).mul_(2).sub_(1)
        return terms.multiply_factor(mode, signs.to(z.device))
    if loss.targets is not None:
        return terms.c.sqrt() * loss.gradient(z, loss.targets)
    if terms.gradient is None:
        raise ValueError("estimation_mode='fisher_empirical' needs the true labels. Register the loss with targets.")
    return torch.where(terms.c > 0, terms.gradient * terms.c.rsqrt(), 0)


def exact_probes(mode: str, losses: Sequence[Terms]) -> Iterator[tuple[Terms, Tensor]]:
    """A probe for each output coordinate of one example, taken in all examples at once."""
    widths = [terms.z.shape[1:].numel() for terms in losses]
    if sum(widths) > MAX_EXACT_PROBES:
        raise ValueError(
            f"estimation_mode={mode!r} would take {sum(widths)} backward passes per batch, one for each output of an "
            f"example, and the limit is {MAX_EXACT_PROBES}. Use {mode.replace('exact', 'curvature_prop')!r}."
        )
    for terms, width in zip(losses, widths, strict=True):
        for coordinate in range(width):
            unit = terms.z.new_zeros(width)
            unit[coordinate] = 1
            yield terms, terms.multiply_factor(mode, unit.view(terms.z.shape[1:]).expand_as(terms.z))
