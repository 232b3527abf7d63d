"""What the estimators that run whole, fresh episodes share, and `FullES`."""

import math
import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import Generator, Tensor

from torchlopt._checks import check_count, check_positive
from torchlopt._random import stream
from torchlopt._stored import meta_training as stored
from torchlopt._tree import Tree, tree_index
from torchlopt.meta.estimators.base import Estimating, SlotEstimates, SlotEstimator, mask_losses
from torchlopt.meta.records import TruncatedUnrollOut, WorkerWeights
from torchlopt.meta.unroll.schedules import TruncationSchedule, overrides_next_state
from torchlopt.meta.unroll.slots import antithetic, device_of, draw_noise, scaled
from torchlopt.meta.unroll.truncated_step import Unroll, VectorizedTruncatedStep, Work


class WholeEpisodeEstimator(SlotEstimator):
    """Keeps no state. Each estimate draws one length, and runs a fresh episode of it in every slot."""

    def __init__(
        self,
        truncated_step: VectorizedTruncatedStep,
        truncation_schedule: TruncationSchedule,
        loss_type: str,
        loss_types: Collection[str],
    ) -> None:
        super().__init__(truncated_step)
        truncated_step._check_never_ends(type(self).__name__)
        if loss_type not in loss_types:
            raise ValueError(f"loss_type must be one of {tuple(loss_types)}, got {loss_type!r}.")
        if truncation_schedule.init(Generator(), None).length >= 2**62:
            raise ValueError(
                f"{type(self).__name__}'s own truncation_schedule must end. Pass a constant or log-uniform one."
            )
        if overrides_next_state(truncation_schedule):
            warnings.warn(
                f"{type(self).__name__} fixes each episode's length in advance, and never calls the next_state of "
                f"{type(truncation_schedule).__name__}. Draw the length in its init.",
                stacklevel=3,
            )
        self.truncation_schedule, self.loss_type = truncation_schedule, loss_type

    def init_worker_state(self, worker_weights: WorkerWeights, key: Generator) -> tuple[()]:
        """Nothing."""
        return ()

    def _length(self, weights: WorkerWeights, seed: int) -> int:
        return int(self.truncation_schedule.init(stream(seed, "length"), weights.outer_state).length)


class FullES(WholeEpisodeEstimator):
    """Antithetic evolution strategies over whole episodes, with F an episode's score:

        grad = mean over slots of (F(theta + eps) - F(theta - eps)) * eps / (2 * std**2)

    Args:
        truncated_step: The inner problem. Its own schedule must be never-ending.
        truncation_schedule: Draws the episodes' length.
        std: The noise's standard deviation.
        loss_type: F is the mean ("avg"), the least ("min") or the last ("last") of the losses, or the
            final state's mean score on `recompute_samples` outer batches ("last_recompute").
        recompute_samples: See `loss_type`.
        clip_loss_diff: Clip the difference of the scores to this size.
        sign_delta_loss_scalar: Then replace it by this times its sign.
        relative: Before either, divide the difference by the scores' mean size, so that no task's scale matters.
    """

    __setstate__ = stored.set_state

    def __init__(
        self,
        truncated_step: VectorizedTruncatedStep,
        truncation_schedule: TruncationSchedule,
        std: float = 0.01,
        loss_type: str = "avg",
        recompute_samples: int = 50,
        clip_loss_diff: float | None = None,
        sign_delta_loss_scalar: float | None = None,
        *,
        relative: bool = False,
    ) -> None:
        super().__init__(truncated_step, truncation_schedule, loss_type, ("avg", "min", "last", "last_recompute"))
        check_positive("std", std)
        check_count("recompute_samples", recompute_samples)
        for name, value in (("clip_loss_diff", clip_loss_diff), ("sign_delta_loss_scalar", sign_delta_loss_scalar)):
            if value is not None:
                check_positive(name, value)
        self.std, self._samples = std, recompute_samples
        self._clip, self._sign_scalar, self._is_relative = clip_loss_diff, sign_delta_loss_scalar, relative

    @torch.no_grad()
    def _estimate(self, weights: WorkerWeights, seed: int, state: Any, with_summary: bool, datas: Any) -> Estimating:
        theta, slots, length = weights.theta, self.truncated_step.num_tasks, self._length(weights, seed)
        noise = draw_noise(theta, weights.frozen, self.std, slots, stream(seed, "noise", device=device_of(theta)))
        scores = yield from self._scores(weights, antithetic(theta, noise), seed, length, datas)
        deltas = scores[0] - scores[1]
        if self._is_relative:
            deltas = deltas / scores.abs().mean(0).clamp_min(torch.finfo(deltas.dtype).tiny)
        if self._clip is not None:
            deltas = deltas.clamp(-self._clip, self._clip)
        if self._sign_scalar is not None:
            deltas = self._sign_scalar * deltas.sign()
        estimates = SlotEstimates(scaled(noise, deltas / (2 * self.std**2)), scores.mean(0), torch.ones_like(deltas))
        yield True
        return self._average(estimates, 2 * slots * length)[:2]

    def _scores(self, weights: WorkerWeights, thetas: Tree, seed: int, length: int, datas: Any) -> Work[Tensor]:
        """Each particle's F, kept as a running value so that memory does not grow with the length."""
        step, outer_state = self.truncated_step, weights.outer_state
        partners = step._whole_episodes_of_partners(thetas, outer_state, stream(seed), length)
        score: Any = torch.tensor(math.inf) if self.loss_type == "min" else 0
        count: Any = 0

        def record(_: int, outs: TruncatedUnrollOut) -> None:
            nonlocal score, count
            losses, masks = mask_losses(outs._replace(mask=outs.mask.unsqueeze(1)))
            if self.loss_type == "avg":
                # Step by step, so that the bits do not depend on how many steps come at once.
                score, count = sum(losses, score), count + masks.sum(0)
            elif self.loss_type == "min":
                score = torch.minimum(torch.where(masks, losses, math.inf).amin(0), score)
            elif self.loss_type == "last":
                is_last = masks & (masks.cumsum(0) == masks.sum(0))
                score = torch.where(masks.any(0), torch.where(is_last, losses, 0).sum(0), score)

        partners = yield from step._unroll(Unroll(thetas, seed, length, outer_state, record, datas), partners)
        if self.loss_type != "last_recompute":
            return score / count if self.loss_type == "avg" else score
        batches, score = step.get_outer_batch(self._samples), 0
        for k in range(self._samples):
            score += step._partner_scores(
                thetas, partners, stream(seed, "score", k), tree_index(batches, k), outer_state
            )
        return score / self._samples
