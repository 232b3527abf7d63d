"""Which form of weight decay a tensor gets, and how much."""

import torch
from torch import Tensor

from torchlopt.learned.helm.observations import STEEP_PATH, Traits, is_free_table, log_share_left, ramp, trend_of
from torchlopt.learned.helm.records import Settings, Shapes, Signals


def decays(
    signals: Signals,
    shapes: Shapes,
    settings: Settings,
    traits: Traits,
    log_decay: Tensor,
    for_passes: Tensor,
    is_one_batch: Tensor,
    is_calm: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The plain one, which is mostly the user's, the cautious one and a table's."""
    is_vector, trained = traits.is_vector, traits.trained
    # Fresh hidden matrices get 10 times the decay, against overfitting. It spoils the fit at the ends.
    log_decay = log_decay + torch.where(traits.is_at_an_end, 0, 2.3 * (1 - trained))
    # A fresh table overfits in its rare rows, so it decays in all, and less. A sparse gradient asks to spare them.
    decays_idle_rows = is_free_table(signals) & (trained < 0.5) & (shapes.is_sparse == 0)
    log_decay = (log_decay - decays_idle_rows.to(log_decay.dtype)).clamp_max(4)
    # A trained matrix's step grows with its entries. Past a size of 0.1, the share that decays must not.
    scale = torch.where(is_vector, 1, (-0.5 * trained * (100 * signals.first_square).clamp_min(1).log()).exp())
    own = torch.where(is_own(settings, traits), 0.075 * log_decay.exp() * scale, 0)
    # A table's decay gives way to a path that has long been steep, unless the gradient shrinks, as in overfitting.
    is_held_back = ramp(signals.run_path_slope - STEEP_PATH) * ramp(0.3 + trend_of(signals))
    # On one batch, the steps of an ever surer head all lead away from 0, so the cautious form never acts.
    # A head whose gradient has not yet fallen is not sure of anything.
    is_sure = traits.is_head * ramp(-0.5 * log_share_left(signals))
    return (
        settings.weight_decay * torch.where(trained < 0.5, 1, scale) + is_sure * is_one_batch * is_calm * for_passes,
        torch.where(decays_idle_rows, 0, torch.maximum(own, for_passes)) * is_calm,
        # The cautious form takes 0.4 of its value on average.
        torch.where(decays_idle_rows, (0.4 * own + for_passes) * (1 - is_held_back), 0),
    )


def is_own(settings: Settings, traits: Traits) -> Tensor:
    """Vectors are offsets, gains and constants, for which 0 is no better than any other value."""
    return (settings.chooses_decay > 0) & ~traits.is_vector
