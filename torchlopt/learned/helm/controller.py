"""Helm's policy: from a few numbers about each tensor to its step size, momentum, decay and damping.

The step is a guess from the tensor's kind, shape and first values, times a gain that the network moves by what it
observes, above all by the gradient's slope along the recent path. With output weights of zero, the guess remains.

With the modules that it imports, it is the only source. The kernels run its trace, so an edit needs no build.
"""

import torch
from torch import Tensor

from torchlopt.learned.helm import observations, overfitting, schedule, step_size, weight_decay
from torchlopt.learned.helm.network import network
from torchlopt.learned.helm.observations import ramp
from torchlopt.learned.helm.records import Controls, Settings, Shapes, Signals, Sums
from torchlopt.learned.rule import Theta

INPUTS, OUTPUTS = 29, 8
# A step is refused if the sizes of one gradient add up to this.
MOST_SUM = 2.0**64
# A gradient that never changes has an agreement of 0.76. Two players seldom pass this.
STEADY = 0.6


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
    signals, scale = observations.observe(old, means, shapes)
    traits, age, level = observations.traits_of(signals, shapes), signals.age, schedule.level(plan, count)
    # A tensor that is steadily walking back from an overshoot needs its steps for that.
    least_slope = 2 * ramp(2 * (old.agreement - STEADY)) - 2
    inputs = observations.inputs(
        signals, means, shapes, traits, least_slope, level / schedule.open_level(count.to(level.dtype))
    )
    passes, guess = overfitting.passes_of(settings.epochs, plan, count), step_size.log_guess(signals, traits)
    log_share_left = observations.pooled(observations.log_share_left(signals), observations.shares_of(shapes))
    inputs += overfitting.inputs(passes, shapes, traits.trained, log_share_left)
    aim, correction, momentum, lookahead, decay, moments, damping, pull = network(theta, inputs)

    circles, swings = observations.motion(signals, shapes)
    signals = signals._replace(gain=step_size.approach(signals, shapes, traits, passes, 1.5 * aim))
    gain, full_step = step_size.fit_to_tensor(signals, means, traits.is_vector, guess, 0.5 * correction)
    length = schedule.expected_length(plan, count)
    peak_guess = (peak := schedule.peak_level(length)) * guess.exp()
    held_back = overfitting.step_factor(passes, signals, shapes, traits, 0.5 * length * peak_guess)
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
    size, peak_step = torch.maximum(observations.sizes(signals, means)[2], 4 * peak_guess), peak * held_back * full_step
    strength = torch.where(weight_decay.is_own(settings, traits), 1 - traits.trained, 0) * pull.exp()
    for_passes = overfitting.decay(passes, shapes, traits.is_table, means.momentum_square, size, peak_step, strength)
    is_calm = (1 - swings) * (1 - 0.85 * circles)
    given_decay, cautious_decay, table_decay = weight_decay.decays(
        signals, shapes, settings, traits, 2 * decay, for_passes, passes.is_one_batch, is_calm
    )
    given_decay = given_decay + settings.shrinkage / (step + 1e-20)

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
