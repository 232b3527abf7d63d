"""PES for AdafacMLP on a one-hidden-layer classifier, jitted in JAX: the peer in meta_training.py.

learned_optimization's release on PyPI does not install, so this is the same computation written afresh.
It is spared the original's resets, which draw a new model for every particle at every step.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Tree = Any
TIME_SCALES = jnp.array([1, 3, 10, 30, 100, 300, 1e3, 3e3, 1e4, 3e4, 1e5])


def init_state(param: jax.Array) -> dict[str, jax.Array]:
    state = {"m": jnp.zeros((3, *param.shape)), "v": jnp.zeros((1, *param.shape))}
    if param.ndim == 1:
        return state | {"full": state["m"]}
    longest = _longest_axis(param)
    return state | {
        "row": state["m"].mean(longest + 1, keepdims=True),
        "column": state["m"].mean(2 - longest, keepdims=True),
    }


def _longest_axis(matrix: jax.Array) -> int:
    return int(matrix.shape[1] >= matrix.shape[0])


def rule_step(
    theta: Tree, p: jax.Array, g: jax.Array, state: Tree, count: jax.Array, layout: str
) -> tuple[jax.Array, Tree]:
    """With the layout "stacked", all 39 inputs form one matrix, as in the original. "folded" borrows our tricks."""

    def ema(name: str, value: jax.Array, rates: list[float], offsets: str) -> jax.Array:
        decay = 1 - jnp.array(rates) * jnp.exp(10 * theta[offsets])
        decay = (decay if name == "m" else decay.clip(0, 1)).reshape(-1, *(1,) * p.ndim)
        return decay * state[name] + (1 - decay) * value

    rates, square = [0.1, 0.01, 0.001], g * g + 1e-30
    m, v = ema("m", g, rates, "momentum_decays"), ema("v", g * g, [0.001], "rms_decays")
    if p.ndim == 1:
        row = column = ema("full", square, rates, "adafactor_decays")
        factor, scaled, moments = jax.lax.rsqrt(row + 1e-9), m * jax.lax.rsqrt(row + 1e-6), {"full": row}
    else:
        longest = _longest_axis(p)
        row = ema("row", square.mean(longest, keepdims=True), rates, "adafactor_decays")
        column = ema("column", square.mean(1 - longest, keepdims=True), rates, "adafactor_decays")
        relative = row / (row.mean(2 - longest, keepdims=True) + 1e-9)
        factor = jax.lax.rsqrt(jnp.maximum(relative, 1e-9)) * jax.lax.rsqrt(jnp.maximum(column, 1e-9))
        scaled, moments = m * factor, {"row": row, "column": column}
    r = jax.lax.rsqrt(v + 1e-6)
    blocks = [g[None], p[None], m, v, m * r, r, g * factor, row, column]
    blocks += [jax.lax.rsqrt(row + 1e-8), jax.lax.rsqrt(column + 1e-8), scaled]
    time, first, bias = jnp.tanh(count / TIME_SCALES - 1), theta["nn/~/w0"], theta["nn/~/b0"]
    if layout == "stacked":
        x = jnp.concatenate([jnp.moveaxis(jnp.broadcast_to(b, (len(b), *p.shape)), 0, -1) for b in blocks], -1).reshape(
            -1, 28
        )
        x = (
            jnp.concatenate([x * jax.lax.rsqrt(1e-5 + (x * x).mean(0)), jnp.broadcast_to(time, (p.size, 11))], -1)
            @ first
            + bias
        )
        for layer in (1, 2):
            x = jax.nn.relu(x) @ theta[f"nn/~/w{layer}"] + theta[f"nn/~/b{layer}"]
        d, a = x.T
    else:
        scales = jnp.concatenate([jax.lax.rsqrt(1e-5 + (b * b).reshape(len(b), -1).mean(1)) for b in blocks])
        x = jnp.concatenate([jnp.broadcast_to(b, (len(b), *p.shape)) for b in blocks]).reshape(28, -1)
        x = (scales[:, None] * first[:28]).T @ x + (bias + time @ first[28:])[:, None]
        for layer in (1, 2):
            x = theta[f"nn/~/w{layer}"].T @ jax.nn.relu(x) + theta[f"nn/~/b{layer}"][:, None]
        d, a = x
    return p - (0.001 * d * jnp.exp(0.001 * a)).reshape(p.shape), {"m": m, "v": v, **moments}


def loss(params: Tree, x: jax.Array, y: jax.Array) -> jax.Array:
    logits = jax.nn.relu(x @ params[0] + params[1]) @ params[2] + params[3]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1).mean()


def make_window(
    theta: Tree, params: Tree, data: tuple[Any, Any], pairs: int, steps: int, batch_size: int, layout: str
) -> Callable[[], None]:
    """A function that runs the next window of PES, and waits for its meta-gradient."""
    std = 0.01

    def particle(theta: Tree, carry: Tree, x: jax.Array, y: jax.Array) -> tuple[Tree, jax.Array]:
        params, states, count = carry
        value, grads = jax.value_and_grad(loss)(params, x, y)
        params, states = zip(
            *(rule_step(theta, *each, count, layout) for each in zip(params, grads, states, strict=True)), strict=True
        )
        return (params, states, count + 1), jnp.minimum(value, 3.45)

    def window(carry: Tree, accumulator: Tree, key: jax.Array, theta: Tree, x: jax.Array, y: jax.Array) -> Tree:
        key, row_key, *keys = jax.random.split(key, 2 + len(theta))
        noise = {
            name: std * jax.random.normal(k, (pairs, *value.shape))
            for (name, value), k in zip(theta.items(), keys, strict=True)
        }
        thetas = jax.tree.map(lambda value, eps: jnp.stack([value + eps, value - eps]), theta, noise)
        both = jax.vmap(jax.vmap(particle), (0, 0, None, None))
        rows = jax.random.randint(row_key, (steps, pairs, batch_size), 0, len(x))
        carry, losses = jax.lax.scan(lambda carry, batch: both(thetas, carry, x[batch], y[batch]), carry, rows)
        accumulator = jax.tree.map(jnp.add, accumulator, noise)
        deltas = (losses[:, 0] - losses[:, 1]).mean(0) / (2 * std**2 * pairs)
        return carry, accumulator, key, jax.tree.map(lambda xi: jnp.tensordot(deltas, xi, 1), accumulator)

    theta, params, data = jax.tree.map(jnp.asarray, (theta, tuple(params), data))
    start = params, tuple(map(init_state, params)), jnp.zeros(())
    state = [
        jax.tree.map(lambda leaf: jnp.tile(leaf, (2, pairs, *(1,) * leaf.ndim)), start),
        jax.tree.map(lambda leaf: jnp.zeros((pairs, *leaf.shape)), theta),
        jax.random.key(0),
    ]
    jitted = jax.jit(window, donate_argnums=0)

    def run() -> None:
        *state[:], grad = jitted(*state, theta, *data)
        jax.block_until_ready(grad)

    return run
