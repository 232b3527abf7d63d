"""What the CPU and the CUDA kernels have in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Self, TypeAlias

import torch
from torch import Tensor

from torchlopt._distributed import Ranks
from torchlopt.learned.rules.elementwise.operands import Operand
from torchlopt.learned.rules.features import DECAY_COUNT, Features
from torchlopt.learned.rules.layers import NetworkShape

# A row of moments: each input's sum of squares, the number of elements, then four sums and four sums of squares.
MOMENTS, _PARAM, _ELEMENTS, _PREVIOUS = 39, 1, 30, 31


class Passes(ABC):
    """One step over all operands and particles. Call the three passes in order, inside `with`.

    Shards of a tensor add up `sums` after the first pass, and `moments` after the second. Both list
    each operand's particles in turn, and each particle's slices.
    """

    def __init__(
        self,
        features: Features,
        shape: NetworkShape,
        operands: Sequence[Operand],
        decays: Tensor,
        reads: Collection[str] = (),
    ) -> None:
        self._features, self._shape, self._operands, self._reads = features, shape, operands, reads
        self._particles = particles = operands[0].particles
        if decays.numel() != particles * DECAY_COUNT or any(operand.particles != particles for operand in operands):
            raise ValueError("The weights and the parameters differ in their number of particles.")
        self._decays = decays.contiguous()
        pieces = [particles * operand.geometry.slices for operand in operands]
        lengths = [count * operand.geometry.sum_count for count, operand in zip(pieces, operands, strict=True)]
        self.sum_offsets = list(accumulate(lengths, initial=0))
        self.sums = torch.empty(self.sum_offsets[-1], dtype=torch.float32, device=decays.device)
        self.moments = torch.empty(sum(pieces), MOMENTS, dtype=torch.float64, device=decays.device)

    def __enter__(self) -> Self:
        return self

    @abstractmethod
    def __exit__(self, *_: object) -> None: ...

    @abstractmethod
    def sum_squares(self) -> Tensor | bool:
        """Fill `sums`, and return whether the gradients are finite. No state changes."""

    def join_sums(self, shards: Ranks, finite: Tensor | bool) -> Tensor | bool:
        """After the first pass, add up the sums that span the shards. Returns whether all gradients are finite."""
        failures = (~torch.as_tensor(finite, device=self.sums.device)).float()
        parts = (
            self.sums[offset:][operand.shared_sums]
            for operand, offset in zip(self._operands, self.sum_offsets, strict=False)
        )
        shards.sum_([failures, *parts])
        return failures == 0 if isinstance(finite, Tensor) else not failures

    @abstractmethod
    def accumulate(self, taken: Tensor | bool) -> None:
        """Step the accumulators, and fill `moments`. With a false tensor, this pass and the next write no state."""

    def statistics(self) -> dict[str, Tensor]:
        """After the second pass, a `Situation`'s statistics, with leading axes (particles, operands)."""
        if not self._reads:
            return {}
        moments = self.moments.view(len(self._operands), -1, MOMENTS).transpose(0, 1)
        means = moments / moments[..., _ELEMENTS, None]
        found = {"param_mean_square": means[..., _PARAM].float()}
        if "previous_moments" in self._reads:
            mean, mean_square = means[..., _PREVIOUS:].chunk(2, -1)
            found["previous_moments"] = torch.stack([mean, (mean_square - mean.square()).clamp_min(0)], -2).float()
        return found

    def apply(self, networks: Tensor, gains: Tensor) -> None:
        """Step the parameters. `networks` and `gains` have, for each particle, one row or one for each operand."""
        size, tensors = self._shape.packed_size(self._features.count), len(self._operands)
        networks = networks.reshape(self._particles, -1, size).float().contiguous().expand(-1, tensors, -1)
        self._apply(networks, gains.reshape(self._particles, -1).float().expand(-1, tensors))
        # Without this, backward through an older graph would use the new values and not notice.
        torch.autograd.graph.increment_version([tensor for operand in self._operands for tensor in operand.written])
        for operand in self._operands:
            operand.write_back()

    @abstractmethod
    def _apply(self, networks: Tensor, gains: Tensor) -> None: ...


Backend: TypeAlias = type[Passes]
