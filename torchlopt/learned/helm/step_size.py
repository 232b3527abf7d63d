"""A tensor's step size, before the schedule: a guess, times a gain that follows the path's slope, within a bound."""

import math

import torch
from torch import Tensor

from torchlopt.learned.helm import overfitting
from torchlopt.learned.helm.observations import (
    STEEP_PATH,
    TINY_SQUARE,
    Traits,
    compress,
    is_free_table,
    log_share_left,
    pooled,
    ramp,
    shares_of,
    sizes,
    trend_of,
)
from torchlopt.learned.helm.records import Shapes, Signals, Sums

# A guess is at most this share of its tensor's size: the larger shares spoil a SIREN. With the gain, at most the next,
# so that a temperature slows down as it nears 0. Neither bound falls below the last, AdamW's lowest usual rate.
GUESSED_SHARE, MOST_SHARE, LEAST_BOUND = 0.03, 0.1, 1e-4
# A tensor that has grown past twice its first size takes at least this share of the excess, as a trained one would.
LEAST_SHARE = 0.003
# A gradient has vanished at this share of its peak. A ConvNet's is far lower once it has learned its rows by heart.
VANISHED = 0.003
# Of a fresh matrix's guess. With all of it, an encoder can collapse under its adapters before the gain has found out.
ADAPTERS_SHARE = 0.3


def log_guess(signals: Signals, traits: Traits) -> Tensor:
    """Of the step at a level of 1. A trained matrix's is a share of its entries' size."""
    width, scale = (traits.size / 64).log(), traits.initial_scale
    matrix = torch.where(traits.is_by_row, -4.7, -5.4 - 0.25 * width.relu()) - 0.75 * width + 0.5 * scale
    fresh = torch.where(is_free_table(signals), -3.7 + 0.25 * scale, matrix)
    fresh = torch.where(traits.is_vector, -3.9 - 0.5 * width, fresh)
    relative = -5.7 - 0.5 * width + 0.5 * (signals.first_square + 1e-12).log()
    fresh = fresh + math.log(ADAPTERS_SHARE) * traits.is_adapter
    guess = torch.lerp(fresh, torch.where(traits.is_vector, fresh - 2.3, relative), traits.trained)
    # The changes of many layers add up. The cap is for mixtures, whose many matrices stand side by side.
    depth = ((~traits.is_vector).sum().to(width.dtype) / 40).clamp(1, 6)
    return guess - torch.where(traits.is_at_an_end, 0, 0.5 * depth.log())


def approach(signals: Signals, shapes: Shapes, traits: Traits, passes: overfitting.Passes, aim: Tensor) -> Tensor:
    """The gain, a little nearer to the network's `aim`."""
    # Pretrained models differ a hundredfold in the steps that they bear. Those fall until the path stops overshooting.
    moves_trained = torch.maximum(traits.trained, traits.is_adapter)
    slope = pooled(0.5 * (signals.path_slope + signals.run_path_slope), shares_of(shapes) * moves_trained)
    aim = aim + moves_trained * (4 * compress(slope) - 1.2).clamp(-2.6, 0)
    # On data that it has seen, the slope also counts what was learned by heart.
    is_settled = traits.trained * ramp(signals.age / passes.steps - 1) * ramp(passes.number - 1)
    return torch.lerp(signals.gain, aim, (1 - is_settled) * 2 / (signals.age + 6))


def fit_to_tensor(
    signals: Signals, means: Sums, is_vector: Tensor, guess: Tensor, correction: Tensor
) -> tuple[Tensor, Tensor]:
    """The new gain and the step at a level of 1, for tensors that are far smaller, or have farther to go, than most."""
    first, now, larger = sizes(signals, means)
    # A size of 0 says nothing.
    is_bounded = ~(signals.is_table > 0) & (signals.first_square > 0)
    guess = torch.where(is_bounded, torch.minimum(guess, (GUESSED_SHARE * larger).clamp_min(LEAST_BOUND).log()), guess)
    guess = torch.maximum(guess, (LEAST_SHARE * (now - 2 * first)).clamp_min(TINY_SQUARE).log())
    # The path stays steep for a tensor that is clamped or held by a decay, so its step must earn growth by moving.
    room = ((MOST_SHARE * (now - first).abs() + TINY_SQUARE).log() - guess - signals.gain).relu()
    growth = torch.minimum(0.3 * (signals.path_slope - STEEP_PATH).relu(), room)
    # On data that is already separated the path is steep too, but successive gradients disagree, or have vanished.
    is_alive = ramp(0.25 * (log_share_left(signals) - math.log(VANISHED)))
    gain = signals.gain + growth * ramp(signals.agreement - 0.1) * is_alive
    step, trend = (guess + gain + correction).exp(), trend_of(signals)
    # A constant that must cross 0 has a steady gradient on its way there. A temperature's grows, or vanishes.
    is_steady = ramp(signals.path_slope - STEEP_PATH) * ramp(0.5 - trend.abs())
    is_steady = is_steady * ramp(0.6 - (means.momentum_square - 1).abs())
    # Only a vector is measured whole.
    bound = MOST_SHARE * torch.where(is_vector, now, larger) + 0.15 * is_steady * step
    # Where the gradient vanishes, as on data that is learned by heart, the steps fade as Adam's do.
    bound = torch.maximum(bound, LEAST_BOUND * (gain + correction).exp()) * (1.5 * (trend + 0.5).clamp_max(0)).exp()
    return gain, torch.where(is_bounded, torch.minimum(step, bound), step)
