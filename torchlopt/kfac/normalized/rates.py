"""`LayerRates`: how far each layer steps along its preconditioned gradient."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchlopt.kfac.normalized.buckets import Bucket

# At `lr` 1, the RMS of a layer's step over that of its first weights. It is less if both the layer and the median one
# have more weights than this many for each term of a batch's loss.
RELATIVE_STEP, WEIGHTS_PER_TERM = 0.5, 300.0
# At `lr` 1, a step is at most this many natural gradients, so that it shrinks near a minimum.
NATURAL_STEP = 10.0
# Squares of less underflow.
_TINY_NORM = 1e-15


class LayerRates:
    """Serves buckets of one device and dtype, with one entry for each of their layers in each of its vectors."""

    def __init__(self, buckets: Sequence[Bucket], usual_size: int) -> None:
        self._buckets, counts = buckets, [len(bucket.blocks) for bucket in buckets]
        # One row for the weights, and one for the biases.
        self._norms, self._decreases, self._plain_decreases = buckets[0].mean_curvature.new_zeros(3, 2, sum(counts))
        self._rates, self._most_step, self._most_rate = buckets[0].mean_curvature.new_zeros(3, sum(counts))
        self._own_norms, self._own_decreases, self._own_plain_decreases = (
            [own.unbind() for own in table.split(counts, 1)]
            for table in (self._norms, self._decreases, self._plain_decreases)
        )
        self._own_rates = self._rates.unsqueeze(1).split(counts)
        layers = [block.layer for bucket in buckets for block in bucket.blocks]
        self._sizes = self._rates.new_tensor(
            [min(math.prod(each.shape), usual_size) if each.tag in ("dense", "conv") else usual_size for each in layers]
        )

    def follow_state(self, terms: Tensor) -> None:
        """Derive the limits from the state, which has changed, and from the number of terms in a batch's loss."""
        norms = torch.cat([bucket.weight_norms() for bucket in self._buckets])
        # With fewer terms a step is more noise, and shrinks as the root of their number, as Adam's best rate does.
        shares = (terms.to(norms).clamp_min(1) * WEIGHTS_PER_TERM / self._sizes).clamp_max_(1).sqrt_()
        torch.mul(norms, shares.mul_(RELATIVE_STEP), out=self._most_step)
        curvatures = torch.cat([bucket.mean_curvature for bucket in self._buckets])
        torch.reciprocal(curvatures.clamp_min_(1e-30), out=self._most_rate).mul_(NATURAL_STEP)

    def precondition_(self, keeps_decrease: bool, budget: float | None) -> None:
        """Write the inverse times the buckets' sources to their targets, at the size of a step at `lr` 1.

        To first order, each layer's step lowers the loss by at most `budget`, or else by as much as its source would.
        """
        for place, bucket in enumerate(self._buckets):
            bucket.multiply_()
            for slot, (source, target) in enumerate(zip(bucket.source_rows, bucket.target_rows, strict=True)):
                if keeps_decrease:
                    _dot_rows(source, source, self._own_plain_decreases[place][slot])
                else:
                    torch.linalg.vector_norm(target, dim=1, out=self._own_norms[place][slot])
                if keeps_decrease or budget is not None:
                    _dot_rows(source, target, self._own_decreases[place][slot])
        if keeps_decrease:
            torch.div(self._plain_decreases.sum(0), self._decreases.sum(0), out=self._rates).nan_to_num_(0, 0, 0)
        else:
            norms = torch.hypot(*self._norms.unbind()).clamp_min_(_TINY_NORM)
            torch.minimum(self._most_step / norms, self._most_rate, out=self._rates)
            if budget is not None:
                torch.fmin(self._rates, self._decreases.sum(0).abs_().reciprocal_().mul_(budget), out=self._rates)
        for bucket, rates in zip(self._buckets, self._own_rates, strict=True):
            for target in bucket.target_rows:
                target.mul_(rates)


def _dot_rows(first: Tensor, second: Tensor, out: Tensor) -> None:
    if len(first) == 1:
        # This needs no temporary.
        torch.mv(first, second[0], out=out)
    else:
        torch.linalg.vecdot(first, second, out=out)
