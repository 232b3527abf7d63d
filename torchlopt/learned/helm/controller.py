"""Helm's policy: from a few numbers about each tensor to its step size, momentum, decay and damping.

The step is a guess from the tensor's kind, shape and first values, times a gain that the network moves by what it
observes, above all by the gradient's slope along the recent path. With output weights of zero, the guess remains.

With overfitting.py and schedule.py, it is the only source. The kernels run its trace, so an edit needs no build.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchlopt.learned.helm import overfitting, schedule
from torchlopt.learned.helm.network import bounded, network
from torchlopt.learned.helm.records import Controls, Settings, Shapes, Signals, Sums
from torchlopt.learned.rule import Theta

INPUTS, OUTPUTS = 29, 8
# The least mean size of a gradient that is still followed.
LEAST_SIZE = 1e-35
# A step is refused if the sizes of one gradient add up to this.
MOST_SUM = 2.0**64
# A guess is at most this share of its tensor's size: the larger shares spoil a SIREN. With the gain, at most the next,
# so that a temperature slows down as it nears 0. Neither bound falls below the last, AdamW's lowest usual rate.
GUESSED_SHARE, MOST_SHARE, LEAST_BOUND = 0.03, 0.1, 1e-4
# A tensor that has grown past twice its first size takes at least this share of the excess, as a trained one would.
LEAST_SHARE = 0.003
# The slope along the path is at most 2. In networks whose steps are about right, it seldom passes this.
STEEP_PATH = 1.5
# A gradient has vanished at this share of its peak. A ConvNet's is far lower once it has learned its rows by heart.
VANISHED = 0.003
# A whole model's agreement lies between these while its gradients are mostly noise, as a language model's are.
SWINGING, CIRCLING = -0.35, 0.15
# A gradient that never changes has an agreement of 0.76. Two players seldom pass this.
STEADY = 0.6
_TINY_SQUARE = 1e-30


class _Traits(NamedTuple):
    """What a tensor's kind, shape and first values say.

    Attributes:
        is_by_row: It is a table, or a tall output layer.
        is_at_an_end: It is a table, or any output layer.
        size: The width of its layer.
        initial_scale: The bounded logarithm of its first entries' size, over what is usual at that width.
        trained: From 0 for a fresh tensor to 1 for a pretrained one.
        is_head: From 0 to 1, whether it is a fresh output layer, and no table.
    """

    is_vector: Tensor
    is_table: Tensor
    is_by_row: Tensor
    is_at_an_end: Tensor
    size: Tensor
    initial_scale: Tensor
    trained: Tensor
    is_head: Tensor


def steer(
    theta: Theta,
    old: Signals,
    sums: Sums,
    shapes: Shapes,
    settings: Settings,
    plan: schedule.Schedule,
    count: Tensor,
    turn: Tensor | None = None,
) -> tuple[Signals, Controls]:
    """The signals with this step's gradient taken in, and the controls. `turn` may time the factors for the age."""
    means = Sums(sums.grad_size / shapes.elements, *(each / shapes.watched for each in sums[1:]))
    signals, scale = _observe(old, means, shapes)
    traits, age, level = _traits(signals, shapes), signals.age, schedule.level(plan, count)
    # A tensor that is steadily walking back from an overshoot needs its steps for that.
    least_slope = 2 * _ramp(2 * (old.agreement - STEADY)) - 2
    inputs = _inputs(signals, means, shapes, traits, least_slope, level / schedule.open_level(count.to(level.dtype)))
    passes, guess = overfitting.passes_of(settings.epochs, plan, count), _log_guess(signals, traits)
    log_share_left = _pooled(_log_share_left(signals), _shares(shapes))
    inputs += overfitting.inputs(passes, shapes, traits.trained, log_share_left)
    aim, correction, momentum, lookahead, decay, moments, damping, pull = network(theta, inputs)

    circles, swings = _motion(signals, shapes)
    signals = signals._replace(gain=_approach(signals, shapes, traits, passes, 1.5 * aim))
    gain, full_step = _fit_to_tensor(signals, means, traits.is_vector, guess, 0.5 * correction)
    length = schedule.expected_length(plan, count)
    peak_guess = (peak := schedule.peak_level(length)) * guess.exp()
    is_new_head = _is_new_head(signals, shapes, traits)
    held_back = overfitting.step_factor(passes, traits.trained, is_new_head, 0.5 * length * peak_guess)
    # A swing is as wide as its steps. Where no planned end will narrow it, they follow the gradient down.
    settling = torch.where(count < plan.begin, 0.5 * swings * log_share_left, 0).exp()
    step = full_step * (held_back * settling * level * ((age + 1) / plan.warmup).clamp_max(1))
    step = torch.where(settings.max_step > 0, torch.minimum(step, settings.max_step), step)

    # What the network chooses for noisy gradients would keep up a swing.
    momentum, lookahead = momentum * (1 - swings), lookahead * (1 - swings)
    momentum_rate = torch.where(
        traits.is_table, 1, torch.sigmoid(1.5 * (momentum + circles) - (2 + settings.log_momentum_odds))
    )
    # A tensor that starts at 0 is a few steps large at once.
    size, peak_step = torch.maximum(_sizes(signals, means)[2], 4 * peak_guess), peak * held_back * full_step
    strength = torch.where(_is_decay_own(settings, traits), 1 - traits.trained, 0) * pull.exp()
    for_passes = overfitting.decay(passes, shapes, traits.is_table, means.momentum_square, size, peak_step, strength)
    given_decay, cautious_decay, table_decay = _decays(signals, shapes, settings, traits, 2 * decay, for_passes)
    is_calm = (1 - swings) * (1 - 0.85 * circles)
    # On one batch, the steps of an ever surer head all lead away from 0, so the cautious form never acts.
    head_decay = traits.is_head * passes.is_one_batch * is_calm * for_passes
    given_decay = given_decay + settings.shrinkage / (step + 1e-20) + head_decay
    cautious_decay = cautious_decay * is_calm

    rate = torch.sigmoid(2 * moments - 3)
    early_rate, late_rate = torch.maximum(rate, 1 / (age + 1)), torch.maximum(4 * rate / (1 + 3 * rate), 4 / (age + 28))
    is_whitened = ~traits.is_table & (settings.has_own_factors > 0)
    takes_in, refreshes = (is_whitened & each for each in are_factors_due(age if turn is None else turn))
    controls = Controls(
        is_finite=((~(sums.grad_size < MOST_SUM)).sum() == 0).to(step.dtype).expand_as(step),
        is_table=signals.is_table,
        scale=scale,
        step=step,
        momentum_rate=momentum_rate,
        lookahead=torch.sigmoid(2 * lookahead - 3),
        decay=given_decay,
        cautious_decay=cautious_decay,
        table_decay=table_decay,
        moments_rate=early_rate,
        factors_rate=torch.where(takes_in, torch.where(age < 8, early_rate, late_rate), 0),
        refreshes_roots=refreshes.to(step.dtype),
        damping=0.003 * (2 * (damping + circles)).exp(),
        weight=age + 1,
        inverse_total_weight=2 / ((age + 1) * (age + 2)),
    )
    decay = given_decay + cautious_decay + table_decay
    signals = signals._replace(
        max_step=settings.max_step, gain=gain, step=step, momentum=1 - momentum_rate, decay=decay
    )
    return signals, controls


def are_factors_due(age: Tensor) -> tuple[Tensor, Tensor]:
    """Whether they take in this gradient, and whether their roots are renewed. The second needs the first."""
    period = 8 + 8 * (age >= 128) + 16 * (age >= 512)
    return (age < 8) | (age % 4 == 0), (age < 3) | (age == 4) | (age % period == 0)


def after_step(signals: Signals, controls: Controls, shapes: Shapes, descent: Tensor) -> Signals:
    """`descent` is the watched entries' sum of the direction times the momentum that it was made from."""
    response = controls.step * (descent / shapes.watched) / controls.momentum_rate
    return signals._replace(age=signals.age + 1, response=torch.lerp(signals.response, response, 2 / (signals.age + 2)))


def _observe(old: Signals, means: Sums, shapes: Shapes) -> tuple[Signals, Tensor]:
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


def _traits(signals: Signals, shapes: Shapes) -> _Traits:
    is_vector, is_table = shapes.is_vector > 0, signals.is_table > 0
    is_by_row, is_at_an_end = is_table | (shapes.is_tall * signals.output > 0), is_table | (signals.output > 0)
    size = torch.where(is_by_row, shapes.columns.clamp_min(64), (shapes.rows * shapes.columns).sqrt())
    size = torch.where(is_vector, shapes.rows, size)
    initial_scale = bounded(_log_scale(signals.first_square, size) + 0.4, 2)
    trained = _trained(signals, is_vector)
    is_head = torch.where(is_table | (signals.output > 1), 0, signals.output * (1 - trained))
    return _Traits(is_vector, is_table, is_by_row, is_at_an_end, size, initial_scale, trained, is_head)


def _inputs(
    signals: Signals, means: Sums, shapes: Shapes, traits: _Traits, least_slope: Tensor, cooling: Tensor
) -> list[Tensor]:
    """The network's. `cooling` is the schedule's level, over what it would be with no end in sight."""
    is_vector, is_table, size = traits.is_vector, traits.is_table, traits.size
    own = [
        _compress(signals.path_slope.clamp_min(least_slope)),
        _compress(signals.run_path_slope.clamp_min(least_slope)),
        3 * signals.agreement,
        torch.where(is_table, 0, bounded(0.5 * (10 * means.momentum_square + 1e-3).log(), 1.5)),
        bounded(2 * _trend(signals), 1.5),
        # The network has never seen a larger gain.
        0.5 * signals.gain.clamp_max(4.5),
    ]
    pooled = [_pooled(each, _shares(shapes)) for each in own]
    growth = _log_scale(means.param_square, size) - _log_scale(signals.first_square, size)
    return [
        *own,
        *pooled,
        traits.trained * pooled[0],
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


def _log_guess(signals: Signals, traits: _Traits) -> Tensor:
    """Of the step at a level of 1. A trained matrix's is a share of its entries' size."""
    width, scale = (traits.size / 64).log(), traits.initial_scale
    matrix = torch.where(traits.is_by_row, -4.7, -5.4 - 0.25 * width.relu()) - 0.75 * width + 0.5 * scale
    fresh = torch.where(_is_free_table(signals), -3.7 + 0.25 * scale, matrix)
    fresh = torch.where(traits.is_vector, -3.9 - 0.5 * width, fresh)
    relative = -5.7 - 0.5 * width + 0.5 * (signals.first_square + 1e-12).log()
    guess = torch.lerp(fresh, torch.where(traits.is_vector, fresh - 2.3, relative), traits.trained)
    # The changes of many layers add up. The cap is for mixtures, whose many matrices stand side by side.
    depth = ((~traits.is_vector).sum().to(width.dtype) / 40).clamp(1, 6)
    return guess - torch.where(traits.is_at_an_end, 0, 0.5 * depth.log())


def _approach(signals: Signals, shapes: Shapes, traits: _Traits, passes: overfitting.Passes, aim: Tensor) -> Tensor:
    """The gain, a little nearer to the network's `aim`."""
    # Pretrained models differ a hundredfold in the steps that they bear. Those fall until the path stops overshooting.
    slope = _pooled(0.5 * (signals.path_slope + signals.run_path_slope), _shares(shapes) * traits.trained)
    aim = aim + traits.trained * (4 * _compress(slope) - 1.2).clamp(-2.6, 0)
    # On data that it has seen, the slope also counts what was learned by heart.
    is_settled = traits.trained * _ramp(signals.age / passes.steps - 1) * _ramp(passes.number - 1)
    return torch.lerp(signals.gain, aim, (1 - is_settled) * 2 / (signals.age + 6))


def _is_new_head(signals: Signals, shapes: Shapes, traits: _Traits) -> Tensor:
    """On a pretrained model, from 0 to 1. One whose path has long been steep, as towards large targets, is let go."""
    is_on_trained = _ramp(_pooled(traits.trained, (1 - shapes.is_vector) * (1 - traits.is_head)) - 0.5)
    return traits.is_head * is_on_trained * (1 - _ramp(signals.run_path_slope - STEEP_PATH))


def _motion(signals: Signals, shapes: Shapes) -> tuple[Tensor, Tensor]:
    """Whether the whole model circles, and whether it swings, each from 0 to 1.

    Two players circle: the gradients agree from step to step, and yet the path leads nowhere. Momentum and whitening
    widen the circle. A model swings where its gradients are too exact to hide a valley's walls, as in a PINN. Neither
    motion is the noise that a decay is there to remove.
    """
    shares = _shares(shapes)
    agreement = _pooled(signals.agreement, shares * (1 - signals.is_table))
    # In the first steps of any run, the gradients agree before there is a path to speak of.
    leads_nowhere = _ramp(0.5 - _pooled(signals.run_path_slope, shares)) * _ramp(signals.age / 100 - 0.5)
    return _ramp(2 * (agreement - CIRCLING)) * leads_nowhere, _ramp(SWINGING - agreement)


def _decays(
    signals: Signals, shapes: Shapes, settings: Settings, traits: _Traits, log_decay: Tensor, for_passes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The user's, the cautious one and a table's."""
    is_vector, trained = traits.is_vector, traits.trained
    # Fresh hidden matrices get 10 times the decay, against overfitting. It spoils the fit at the ends.
    log_decay = log_decay + torch.where(traits.is_at_an_end, 0, 2.3 * (1 - trained))
    # A fresh table overfits in its rare rows, so it decays in all, and less. A sparse gradient asks to spare them.
    decays_idle_rows = _is_free_table(signals) & (trained < 0.5) & (shapes.is_sparse == 0)
    log_decay = (log_decay - decays_idle_rows.to(log_decay.dtype)).clamp_max(4)
    # A trained matrix's step grows with its entries. Past a size of 0.1, the share that decays must not.
    scale = torch.where(is_vector, 1, (-0.5 * trained * (100 * signals.first_square).clamp_min(1).log()).exp())
    own = torch.where(_is_decay_own(settings, traits), 0.075 * log_decay.exp() * scale, 0)
    # A table's decay gives way to a path that has long been steep, unless the gradient shrinks, as in overfitting.
    is_held_back = _ramp(signals.run_path_slope - STEEP_PATH) * _ramp(0.3 + _trend(signals))
    return (
        settings.weight_decay * torch.where(trained < 0.5, 1, scale),
        torch.where(decays_idle_rows, 0, torch.maximum(own, for_passes)),
        # The cautious form takes 0.4 of its value on average.
        torch.where(decays_idle_rows, (0.4 * own + for_passes) * (1 - is_held_back), 0),
    )


def _is_decay_own(settings: Settings, traits: _Traits) -> Tensor:
    """Vectors are offsets, gains and constants, for which 0 is no better than any other value."""
    return (settings.chooses_decay > 0) & ~traits.is_vector


def _fit_to_tensor(
    signals: Signals, means: Sums, is_vector: Tensor, guess: Tensor, correction: Tensor
) -> tuple[Tensor, Tensor]:
    """The new gain and the step at a level of 1, for tensors that are far smaller, or have farther to go, than most."""
    first, now, larger = _sizes(signals, means)
    # A size of 0 says nothing.
    is_bounded = ~(signals.is_table > 0) & (signals.first_square > 0)
    guess = torch.where(is_bounded, torch.minimum(guess, (GUESSED_SHARE * larger).clamp_min(LEAST_BOUND).log()), guess)
    guess = torch.maximum(guess, (LEAST_SHARE * (now - 2 * first)).clamp_min(_TINY_SQUARE).log())
    # The path stays steep for a tensor that is clamped or held by a decay, so its step must earn growth by moving.
    room = ((MOST_SHARE * (now - first).abs() + _TINY_SQUARE).log() - guess - signals.gain).relu()
    growth = torch.minimum(0.3 * (signals.path_slope - STEEP_PATH).relu(), room)
    # On data that is already separated the path is steep too, but successive gradients disagree, or have vanished.
    is_alive = _ramp(0.25 * ((signals.grad_size + LEAST_SIZE) / (signals.peak_grad_size + LEAST_SIZE) / VANISHED).log())
    gain = signals.gain + growth * _ramp(signals.agreement - 0.1) * is_alive
    step, trend = (guess + gain + correction).exp(), _trend(signals)
    # A constant that must cross 0 has a steady gradient on its way there. A temperature's grows, or vanishes.
    is_steady = _ramp(signals.path_slope - STEEP_PATH) * _ramp(0.5 - trend.abs())
    is_steady = is_steady * _ramp(0.6 - (means.momentum_square - 1).abs())
    # Only a vector is measured whole.
    bound = MOST_SHARE * torch.where(is_vector, now, larger) + 0.15 * is_steady * step
    # Where the gradient vanishes, as on data that is learned by heart, the steps fade as Adam's do.
    bound = torch.maximum(bound, LEAST_BOUND * (gain + correction).exp()) * (1.5 * (trend + 0.5).clamp_max(0)).exp()
    return gain, torch.where(is_bounded, torch.minimum(step, bound), step)


def _sizes(signals: Signals, means: Sums) -> tuple[Tensor, Tensor, Tensor]:
    """The entries' root mean square at first, now, and the larger of the two. A table's is measured only at first."""
    first = (signals.first_square + _TINY_SQUARE).sqrt()
    now = torch.where(signals.is_table > 0, first, (means.param_square + _TINY_SQUARE).sqrt())
    return first, now, torch.maximum(first, now)


def _shares(shapes: Shapes) -> Tensor:
    """A model has many small vectors, whose signals are mostly noise."""
    return 1 - 0.9 * shapes.is_vector


def _pooled(values: Tensor, shares: Tensor) -> Tensor:
    """The mean over the model's tensors, or 0 if none has a share."""
    return (values * shares).sum() / shares.sum().clamp_min(1e-6)


def _trend(signals: Signals) -> Tensor:
    """The logarithm of the gradient's size over what it used to be."""
    return (signals.grad_size + LEAST_SIZE).log() - signals.slow_log


def _log_share_left(signals: Signals) -> Tensor:
    """Of the gradient's size, against its peak."""
    return (signals.grad_size + LEAST_SIZE).log() - (signals.peak_grad_size + LEAST_SIZE).log()


def _log_scale(mean_square: Tensor, size: Tensor) -> Tensor:
    return 0.5 * (mean_square * size + 0.1).log()


def _ramp(excess: Tensor) -> Tensor:
    """Whether it is above 0, in a form that rounding cannot switch."""
    return (4 * excess).clamp(0, 1)


def _is_free_table(signals: Signals) -> Tensor:
    """A tied table takes an output layer's small steps. Positions that grew faster would drown out its tokens."""
    return (signals.is_table > 0) & (signals.output.amax() < 2)


def _compress(slope: Tensor) -> Tensor:
    """A noisy gradient's slope is small, and its sign still tells much."""
    return 1.5 * slope * (slope.abs() + 0.03).rsqrt()


def _trained(signals: Signals, is_vector: Tensor) -> Tensor:
    """From 0 to 1. Where a good share of the matrices were trained, less evidence will do, and for a vector none."""
    is_matrix = (~is_vector).to(signals.age.dtype)
    share = (torch.sigmoid(signals.correlation - 8) * is_matrix).sum() / is_matrix.sum().clamp_min(1)
    is_plausible = torch.sigmoid(2 * signals.irregularity + torch.where(is_vector, 30, -10))
    return torch.maximum(torch.sigmoid(signals.irregularity - 12), (4 * share - 0.6).clamp(0, 1) * is_plausible)
