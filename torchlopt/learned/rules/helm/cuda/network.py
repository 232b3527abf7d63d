# mypy: ignore-errors
"""The controller's network and its small functions, with a lane for each tensor."""

import triton
import triton.language as tl


@triton.jit
def tanh(x):
    return 1 - 2 / (tl.exp(2 * tl.minimum(x, 20.0)) + 1)


@triton.jit
def bounded(x, bound):
    return bound * tanh(x / bound)


@triton.jit
def toward(old, new, rate):
    return old + rate * (new - old)


@triton.jit
def network(weights, inputs, hidden_size, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr):
    """The outputs, (tensors, 8), for a tuple of inputs, of weights as `packed_weights` lays them out."""
    INPUTS: tl.constexpr = len(inputs)
    units, outputs = tl.arange(0, HIDDEN)[None, :], tl.arange(0, 8)[None, :]
    output_w = weights + (INPUTS + 1) * hidden_size
    skip_w = output_w + hidden_size * OUTPUTS
    lanes = tl.zeros_like(inputs[0])[:, None]
    hidden = lanes + tl.load(weights + INPUTS * hidden_size + units, units < hidden_size, other=0.0)
    out = lanes + tl.load(skip_w + INPUTS * OUTPUTS + outputs, outputs < OUTPUTS, other=0.0)
    for place in tl.static_range(INPUTS):
        value = inputs[place][:, None]
        hidden += value * tl.load(weights + place * hidden_size + units, units < hidden_size, other=0.0)
        out += value * tl.load(skip_w + place * OUTPUTS + outputs, outputs < OUTPUTS, other=0.0)
    hidden = tanh(hidden)
    for place in tl.static_range(OUTPUTS):
        weight = tl.load(output_w + units * OUTPUTS + place, units < hidden_size, other=0.0)
        out += tl.where(outputs == place, tl.sum(hidden * weight, 1)[:, None], 0.0)
    return bounded(out, 3.0)


@triton.jit
def column_of(outputs, place: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, 8)[None, :] == place, outputs, 0.0), 1)
