"""Helm's controller: from a few numbers about each tensor to its step size, momentum, decay and damping.

Every input is bounded, and so is every correction. With output weights of zero, the hand-made rule remains.
All tensors here have one entry for each tensor of the model. csrc/helm_controller.h is the same in C++,
and cuda/controller.py in Triton.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchlopt.learned.rule import Theta, Weight, constant, truncated_normal

INPUTS, OUTPUTS = 21, 6
TINY = 1e-30
# The direction is clipped at this many times its root mean square, and the roots are taken afresh this often.
CLIP, REFRESH_EVERY = 5.0, 10
# Far above any trained weight, and low enough that a tensor's sum of squares stays finite.
EXTREME = 2.0**40


class Signals(NamedTuple):
    """What a tensor remembers of its training.

    Attributes:
        age: Its number of steps.
        first_square: The parameter's mean square before its first step.
        grad_square: A running mean of the gradient's mean square. Gradients are divided by its root.
        slow_log: A slower running mean of that one's logarithm.
        agreement: The gradient's slope along the last direction, as a share of the slope that was expected.
        run_agreement: The same, averaged over the whole run.
        cosine: Between the gradient and the momentum.
        momentum_square: The momentum's mean square: near 1 if gradients agree, and small if they are noise.
        slope: The expected slope: the mean of the momentum times the last direction.
        alignment: The cosine between those two, which falls as whitening does more.
    """

    age: Tensor
    first_square: Tensor
    grad_square: Tensor
    slow_log: Tensor
    agreement: Tensor
    run_agreement: Tensor
    cosine: Tensor
    momentum_square: Tensor
    slope: Tensor
    alignment: Tensor


class Means(NamedTuple):
    """Means over a tensor's elements, before the step."""

    grad_square: Tensor
    param_square: Tensor
    grad_momentum: Tensor
    grad_direction: Tensor


class Controls(NamedTuple):
    """What the controller decides. A rate is the newest gradient's share in a running mean."""

    step: Tensor
    momentum_rate: Tensor
    lookahead: Tensor
    decay: Tensor
    moments_rate: Tensor
    damping: Tensor


def moderate(params: Tensor) -> Tensor:
    """`params` less entries such as a mask's -inf, which are neither measured nor decayed."""
    return torch.where(params.abs() < EXTREME, params, 0)


def observed(old: Signals, means: Means, num_steps: Tensor) -> Signals:
    """The signals with this step's gradient taken in."""
    even = 1 / (old.age + 1)
    rate = even.clamp_min(0.1)
    grad_square = torch.lerp(old.grad_square, means.grad_square, rate)
    scale = (grad_square + TINY).rsqrt()
    agreement = torch.tanh(scale * means.grad_direction / (old.slope.abs() + 1e-6))
    cosine = means.grad_momentum * (means.grad_square + TINY).rsqrt() * (old.momentum_square + 1e-12).rsqrt()
    return old._replace(
        first_square=torch.where(old.age == 0, means.param_square, old.first_square),
        grad_square=grad_square,
        slow_log=torch.lerp(old.slow_log, (grad_square + TINY).log(), torch.maximum(even, 10 / (num_steps + 10))),
        agreement=torch.lerp(old.agreement, agreement, rate),
        run_agreement=torch.lerp(old.run_agreement, agreement, even),
        cosine=torch.lerp(old.cosine, cosine, rate),
    )


def controls(theta: Theta, signals: Signals, means: Means, sides: Tensor, count: Tensor, num_steps: Tensor) -> Controls:
    """`sides` holds each tensor's rows and columns."""
    rows, columns = sides.unbind(1)
    is_vector = rows == 1
    size = torch.where(is_vector, columns, (rows * columns).sqrt())
    # Past the end, the last step's schedule holds.
    progress = torch.minimum(count.to(size.dtype), num_steps - 1) / num_steps
    first_scale = 0.5 * (signals.first_square * size + 0.1).log()
    pooled = [
        bounded(first_scale + 0.4, 2),
        3 * signals.agreement,
        3 * signals.run_agreement,
        bounded(0.5 * (10 * signals.momentum_square + 1e-3).log(), 1.5),
        bounded((signals.grad_square + TINY).log() - signals.slow_log, 1.5),
    ]
    inputs = [
        *pooled,
        *(each.mean() for each in pooled),
        2 * progress - 1,
        2 / (1 + 20 * progress),
        0.5 * (1.01 - progress).log() + 0.4,
        bounded(0.7 * (num_steps / 500).log(), 2),
        20 / (10 + signals.age),
        2 * is_vector.to(size.dtype) - 1,
        bounded((size / 64).log(), 1.5),
        torch.where(is_vector, 0, bounded(0.7 * (rows / columns).log().abs(), 2) - 1),
        bounded(0.5 * (means.param_square * size + 0.1).log() - first_scale, 2),
        3 * signals.cosine,
        3 * signals.alignment - 2,
    ]
    step, momentum, lookahead, decay, moments, damping = network(
        theta, torch.stack(torch.broadcast_tensors(*inputs), 1)
    ).unbind(1)
    # Tensors that start larger than the others, as embeddings do, take larger steps.
    initial_scale = torch.where(is_vector, 0, 0.5 * pooled[0])
    peak = torch.where(is_vector, 0.008, 0.0045) * (size / 64) ** torch.where(is_vector, -0.5, -0.75)
    schedule = ((signals.age + 1) / (0.05 * num_steps)).clamp_max(1) * (1 - progress)
    return Controls(
        peak * (num_steps / 1000) ** -0.25 * schedule * (initial_scale + step).exp(),
        torch.sigmoid(momentum - 2),
        torch.sigmoid(2 * lookahead - 3),
        0.03 * (2 * decay).clamp_max(4).exp(),
        torch.maximum(torch.sigmoid(moments - 3), 1 / (signals.age + 1)),
        0.003 * (2 * damping).exp(),
    )


def is_refresh_due(signals: Signals, count: Tensor) -> Tensor:
    """Whether this step takes new inverse roots."""
    return (signals.age < REFRESH_EVERY) | (count % REFRESH_EVERY == 0)


def gated_step(step: Tensor, momentum_square: Tensor) -> Tensor:
    """A tensor whose gradient has vanished comes to rest, though its direction is normalised."""
    return step * (momentum_square / (momentum_square + 1e-3))


def after_step(signals: Signals, momentum_square: Tensor, slope: Tensor) -> Signals:
    """The signals with the step that was just taken."""
    alignment = slope * (momentum_square + 1e-12).rsqrt()
    return signals._replace(age=signals.age + 1, momentum_square=momentum_square, slope=slope, alignment=alignment)


def packed_weights(theta: Theta, particle_axes: int, device: torch.device) -> Tensor:
    """The network as the kernels read it: one row of float32 for each particle."""
    names = "hidden/w", "hidden/b", "output/w", "skip/w", "output/b"
    return torch.cat([theta[name].detach().flatten(particle_axes) for name in names], -1).to(device, torch.float32)


def network_weights(inputs: int, hidden: int, outputs: int) -> dict[str, Weight]:
    """Its outputs start at 0."""
    return {
        "hidden/w": truncated_normal((inputs, hidden), inputs // 2),
        "hidden/b": constant(0.0, (hidden,)),
        "output/w": constant(0.0, (hidden, outputs)),
        "skip/w": constant(0.0, (inputs, outputs)),
        "output/b": constant(0.0, (outputs,)),
    }


def network(theta: Theta, inputs: Tensor) -> Tensor:
    """One hidden layer, and a linear path beside it."""
    hidden = torch.tanh(inputs @ theta["hidden/w"] + theta["hidden/b"])
    return bounded(hidden @ theta["output/w"] + inputs @ theta["skip/w"] + theta["output/b"], 3)


def bounded(x: Tensor, bound: float) -> Tensor:
    """About `x` near 0, and never past the bound."""
    return bound * torch.tanh(x / bound)
