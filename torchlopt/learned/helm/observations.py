"""What the controller makes of its sums: running means, the traits of each tensor, and how the whole model moves."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchlopt.learned.helm.network import bounded
from torchlopt.learned.helm.records import Shapes, Signals, Sums

# The least mean size of a gradient that is still followed.
LEAST_SIZE = 1e-35
# The slope along the path is at most 2. In networks whose steps are about right, it seldom passes this.
STEEP_PATH = 1.5
# A whole model's agreement lies between these while its gradients are mostly noise, as a language model's are.
SWINGING, CIRCLING = -0.35, 0.15
# A low-rank factor's sides differ by more than this. Those of a transformer's own matrices seldom do.
THIN = 4
TINY_SQUARE = 1e-30


class Traits(NamedTuple):
    """What a tensor's kind, shape and first values say.

    Attributes:
        is_by_row: It is a table, or a tall output layer.
        is_at_an_end: It is a table, or any output layer.
        size: The width of its layer.
        initial_scale: The bounded logarithm of its first entries' size, over what is usual at that width.
        trained: From 0 for a fresh tensor to 1 for a pretrained one.
        is_head: From 0 to 1, whether it is a fresh output layer, and no table.
        is_adapter: From 0 to 1, whether it is a low-rank factor of a change to a frozen matrix.
    """

    is_vector: Tensor
    is_table: Tensor
    is_by_row: Tensor
    is_at_an_end: Tensor
    size: Tensor
    initial_scale: Tensor
    trained: Tensor
    is_head: Tensor
    is_adapter: Tensor


def observe(old: Signals, means: Sums, shapes: Shapes) -> tuple[Signals, Tensor]:
    """The running means with this gradient taken in, and what brings it to its usual size."""
    size, age = means.grad_size, old.age
    is_first = old.grad_size == 0
    followed = torch.lerp(old.grad_size, torch.minimum(size, 3 * old.grad_size), (1 / (age + 1)).clamp_min(0.1))
    usual = torch.where(is_first, size, torch.where(size > 0, torch.minimum(followed, 10 * size), old.grad_size))
    scale = 1 / torch.maximum(usual, 0.5 * size).clamp_min(LEAST_SIZE)
    looks_up = (shapes.is_tall > old.output) & is_first & (size > 0) & (means.zeros > 0.5) | (shapes.is_sparse > 0)
    path_slope = bounded(scale * means.grad_path / ((age + 1) * old.response.abs() + 1e-20), 2)
    agreement = torch.tanh(scale * means.grad_momentum / (means.momentum_square + 1e-10))
    fast, slow = (1 / age.clamp_min(1)).clamp_min(0.2), 2 / (age.clamp_min(1) + 1)
    return old._replace(
        is_table=torch.where(looks_up, 1, old.is_table),
        # A huge first batch is soon forgotten.
        peak_grad_size=torch.where(age < 8, usual, torch.maximum(old.peak_grad_size, usual)),
        grad_size=usual,
        slow_log=torch.lerp(old.slow_log, (usual + LEAST_SIZE).log(), torch.where(is_first, 1, 8 / (age + 16))),
        path_slope=torch.lerp(old.path_slope, path_slope, fast),
        run_path_slope=torch.lerp(old.run_path_slope, path_slope, slow),
        agreement=torch.lerp(old.agreement, agreement, (1 / age.clamp_min(1)).clamp_min(0.1)),
    ), scale


def traits_of(signals: Signals, shapes: Shapes) -> Traits:
    is_vector, is_table = shapes.is_vector > 0, signals.is_table > 0
    is_by_row, is_at_an_end = is_table | (shapes.is_tall * signals.output > 0), is_table | (signals.output > 0)
    size = torch.where(is_by_row, shapes.columns.clamp_min(64), (shapes.rows * shapes.columns).sqrt())
    size = torch.where(is_vector, shapes.rows, size)
    initial_scale = bounded(_log_scale(signals.first_square, size) + 0.4, 2)
    trained = _trained(signals, is_vector)
    is_head = torch.where(is_table | (signals.output > 1), 0, signals.output * (1 - trained))
    is_adapter = _is_adapter(signals, shapes, ~(is_vector | is_at_an_end))
    return Traits(is_vector, is_table, is_by_row, is_at_an_end, size, initial_scale, trained, is_head, is_adapter)


def inputs(
    signals: Signals, means: Sums, shapes: Shapes, traits: Traits, least_slope: Tensor, cooling: Tensor
) -> list[Tensor]:
    """The network's. `cooling` is the schedule's level, over what it would be with no end in sight."""
    is_vector, is_table, size = traits.is_vector, traits.is_table, traits.size
    own = [
        compress(signals.path_slope.clamp_min(least_slope)),
        compress(signals.run_path_slope.clamp_min(least_slope)),
        3 * signals.agreement,
        torch.where(is_table, 0, bounded(0.5 * (10 * means.momentum_square + 1e-3).log(), 1.5)),
        bounded(2 * trend_of(signals), 1.5),
        # The network has never seen a larger gain.
        0.5 * signals.gain.clamp_max(4.5),
    ]
    whole = [pooled(each, shares_of(shapes)) for each in own]
    growth = _log_scale(means.param_square, size) - _log_scale(signals.first_square, size)
    return [
        *own,
        *whole,
        traits.trained * whole[0],
        traits.trained,
        shapes.is_vector,
        signals.is_table,
        torch.where(is_table, 0, signals.output.clamp_max(1)),
        traits.initial_scale,
        bounded((size / 64).log(), 1.5),
        torch.where(is_vector, 0, bounded(0.7 * (shapes.rows / shapes.columns).log().abs(), 2) - 1),
        torch.where(is_table, 0, bounded(growth, 2)),
        16 / (8 + signals.age),
        bounded(0.5 * ((signals.age + 1) / 100).log(), 2),
        bounded(cooling.log(), 2),
    ]


def motion(signals: Signals, shapes: Shapes) -> tuple[Tensor, Tensor]:
    """Whether the whole model circles, and whether it swings, each from 0 to 1.

    Two players circle: the gradients agree from step to step, and yet the path leads nowhere. Momentum and whitening
    widen the circle. A model swings where its gradients are too exact to hide a valley's walls, as in a PINN. Neither
    motion is the noise that a decay is there to remove.
    """
    shares = shares_of(shapes)
    agreement = pooled(signals.agreement, shares * (1 - signals.is_table))
    # In the first steps of any run, the gradients agree before there is a path to speak of.
    leads_nowhere = ramp(0.5 - pooled(signals.run_path_slope, shares)) * ramp(signals.age / 100 - 0.5)
    return ramp(2 * (agreement - CIRCLING)) * leads_nowhere, ramp(SWINGING - agreement)


def sizes(signals: Signals, means: Sums) -> tuple[Tensor, Tensor, Tensor]:
    """The entries' root mean square at first, now, and the larger of the two. A table's is measured only at first."""
    first = (signals.first_square + TINY_SQUARE).sqrt()
    now = torch.where(signals.is_table > 0, first, (means.param_square + TINY_SQUARE).sqrt())
    return first, now, torch.maximum(first, now)


def shares_of(shapes: Shapes) -> Tensor:
    """A model has many small vectors, whose signals are mostly noise."""
    return 1 - 0.9 * shapes.is_vector


def pooled(values: Tensor, shares: Tensor) -> Tensor:
    """The mean over the model's tensors, or 0 if none has a share."""
    return (values * shares).sum() / shares.sum().clamp_min(1e-6)


def trend_of(signals: Signals) -> Tensor:
    """The logarithm of the gradient's size over what it used to be."""
    return (signals.grad_size + LEAST_SIZE).log() - signals.slow_log


def log_share_left(signals: Signals) -> Tensor:
    """Of the gradient's size, against its peak."""
    return (signals.grad_size + LEAST_SIZE).log() - (signals.peak_grad_size + LEAST_SIZE).log()


def ramp(excess: Tensor) -> Tensor:
    """Whether it is above 0, in a form that rounding cannot switch."""
    return (4 * excess).clamp(0, 1)


def is_free_table(signals: Signals) -> Tensor:
    """A tied table takes an output layer's small steps. Positions that grew faster would drown out its tokens."""
    return (signals.is_table > 0) & (signals.output.amax() < 2)


def compress(slope: Tensor) -> Tensor:
    """A noisy gradient's slope is small, and its sign still tells much."""
    return 1.5 * slope * (slope.abs() + 0.03).rsqrt()


def _log_scale(mean_square: Tensor, size: Tensor) -> Tensor:
    return 0.5 * (mean_square * size + 0.1).log()


def _trained(signals: Signals, is_vector: Tensor) -> Tensor:
    """From 0 to 1. Where a good share of the matrices were trained, less evidence will do, and for a vector none."""
    is_matrix = (~is_vector).to(signals.age.dtype)
    share = pooled(torch.sigmoid(signals.correlation - 8), is_matrix)
    is_plausible = torch.sigmoid(2 * signals.irregularity + torch.where(is_vector, 30, -10))
    return torch.maximum(torch.sigmoid(signals.irregularity - 12), ramp(share - 0.15) * is_plausible)


def _is_adapter(signals: Signals, shapes: Shapes, is_hidden: Tensor) -> Tensor:
    """Half of a model's low-rank factors start at 0, and half are tall. Convolutions that start at 0 are all wide."""
    is_tall = shapes.rows > THIN * shapes.columns
    is_thin = is_hidden & (is_tall | (shapes.columns > THIN * shapes.rows))
    pairs = torch.minimum((is_thin & is_tall).sum(), (is_thin & (signals.first_square == 0)).sum())
    return is_thin * ramp(2 * pairs.to(signals.age.dtype) / is_hidden.sum().clamp_min(1) - 0.5)
