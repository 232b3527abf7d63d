"""What Helm does when a run passes over its data several times. Like controller.py, it is traced for the kernels.

Training gradients cannot show overfitting, but the number of passes predicts it. Told of one pass, nothing here acts.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchlopt.learned.helm import schedule
from torchlopt.learned.helm.network import bounded
from torchlopt.learned.helm.observations import STEEP_PATH, Traits, pooled, ramp
from torchlopt.learned.helm.records import Shapes, Signals
from torchlopt.learned.helm.tiles import MOST_BOOST

# The decay's pull, over the drift that one pass's noise causes. A matrix's is cautious, and so acts on fewer entries.
MATRIX_PULL, TABLE_PULL = 6.4, 0.8
# A model with fewer parameters than this for each batch of the data has little room to learn them by heart.
PARAMETERS_PER_BATCH = 700
# Step times decay, added up over a pass, stays below this. More would erase what the last pass taught.
MOST_SHRINKAGE = 7
# A run that is planned for more passes than this is likely to be stopped early, and must still move.
MOST_EPOCHS_FOR_STEP = 8
# A new head's guessed steps still add up to this. With much less, a head on small features cannot get anywhere.
LEAST_TRAVEL = 0.15
# Labels for a new head are usually few. With no word of length or passes, it is held back as in a run of this many.
USUAL_EPOCHS = 4
# A pretrained model learns most in its first pass, and later ones by heart. So its steps fall by up to this power more.
TAPER = 2.5


class Passes(NamedTuple):
    """How many the run makes as it is planned now, the steps of each, and the share of the run that is to come.

    They `are_unknown` if neither they nor the length were given, and then count as one.
    """

    number: Tensor
    steps: Tensor
    share_ahead: Tensor
    are_unknown: Tensor

    @property
    def share_seen_before(self) -> Tensor:
        """Of the run's batches."""
        return 1 - 1 / self.number

    @property
    def is_one_batch(self) -> Tensor:
        """1 for a full batch, and near 0 past a few dozen."""
        return 4 / (self.steps + 3)


def passes_of(epochs: Tensor, plan: schedule.Schedule, count: Tensor) -> Passes:
    """`epochs` belongs to the length that was given, so a run that `finish_in` extends makes more passes."""
    length, given = schedule.expected_length(plan, count), plan.num_steps.to(plan.slope.dtype)
    steps = torch.where(given > 0, given, length) / epochs.clamp_min(1)
    share_ahead = (length - count.to(length.dtype)).clamp_min(1) / length
    return Passes(torch.where(epochs > 1, length / steps, 1).clamp_min(1), steps, share_ahead, given + epochs == 0)


def inputs(passes: Passes, shapes: Shapes, trained: Tensor, log_share_left: Tensor) -> list[Tensor]:
    """The network's. With one pass they are all 0."""
    repeats, seen = bounded(0.5 * passes.number.log(), 2), passes.share_seen_before
    vanished = bounded(0.5 * log_share_left, 2)
    return [repeats, 2 * trained * seen, seen * _room(passes, shapes), seen * passes.is_one_batch, seen * vanished]


def step_factor(passes: Passes, signals: Signals, shapes: Shapes, traits: Traits, travel: Tensor) -> Tensor:
    """0 is no home for a pretrained tensor, so shorter steps hold it back, and not a decay.

    A new head on such tensors is held back too, since its size sets how sure the model is of what it learns by heart.
    `travel` is what its guessed steps would add up to.
    """
    repeats, seen = passes.number.clamp_max(MOST_EPOCHS_FOR_STEP).log(), passes.share_seen_before
    # Where a table or a head is all that is trained, nothing else could learn in its place.
    has_trained_body = ramp(pooled(traits.trained, (1 - shapes.is_vector) * ~traits.is_at_an_end) - 0.5)
    # One whose path has long been steep, as towards large targets, is let go.
    is_new_head = traits.is_head * has_trained_body * (1 - ramp(signals.run_path_slope - STEEP_PATH))
    planned = torch.minimum(1.5 * repeats, (travel / LEAST_TRAVEL).clamp_min(1).log())
    # With no end in sight, it has time to arrive.
    caution = is_new_head * torch.where(passes.are_unknown, 1.5 * math.log(USUAL_EPOCHS), planned)
    # While the output layer has far to go, the rest has to follow it.
    slope = torch.maximum(signals.run_path_slope, (signals.output.clamp_max(1) * signals.run_path_slope).amax())
    taper = TAPER * seen * passes.share_ahead.log() * (1 - ramp(slope - STEEP_PATH))
    # A rare row's boosted steps come from the same few examples in each pass.
    unboosted = math.log(MOST_BOOST) * seen * has_trained_body * traits.is_by_row
    return (traits.trained * (taper - 0.5 * repeats - unboosted) + ramp(caution) * taper - caution).exp()


def decay(
    passes: Passes,
    shapes: Shapes,
    is_table: Tensor,
    momentum_square: Tensor,
    size: Tensor,
    peak_step: Tensor,
    strength: Tensor,
) -> Tensor:
    """For a fresh tensor whose entries have this `size`. The network sets the `strength`, which is about 1.

    Over a pass of M steps, the gradients' noise adds up to a drift of about 1 / sqrt(M) a step. It comes back in every
    pass, and following it is overfitting. So the decay pulls as hard as that. A full batch's noise is dropout's.
    """
    drift = passes.steps.sqrt() / (passes.steps + 8)
    # The momentum's square is about 1.6 for a steady gradient, and far less for noise.
    noise = (1 / (momentum_square + 1e-6) - 0.6).clamp(0, 16).sqrt()
    pull = drift * _room(passes, shapes) * torch.where(is_table, TABLE_PULL, MATRIX_PULL * noise)
    most = MOST_SHRINKAGE / ((passes.steps + 16) * peak_step + 1e-12)
    return passes.share_seen_before * strength * torch.minimum(pull / size, most)


def _room(passes: Passes, shapes: Shapes) -> Tensor:
    """For learning the data by heart, from 0 to 1."""
    return 1 / (1 + PARAMETERS_PER_BATCH * passes.steps / shapes.elements.sum())
