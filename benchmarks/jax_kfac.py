"""The networks of `kfac_step.py` under kfac-jax, in JAX's own layouts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import kfac_jax
from torch import Tensor, nn


def _parameters(layer: nn.Module) -> list[Any]:
    values = [jnp.asarray(param.detach().cpu().numpy()) for param in layer.parameters()]
    return [value.T if value.ndim > 1 else value for value in values]


def _apply(layer: nn.Module, own: list[Any], x: Any) -> Any:
    match layer:
        case nn.Linear():
            return x @ own[0] + own[1]
        case nn.Conv2d():
            return jax.lax.conv_general_dilated(x, own[0], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        case nn.BatchNorm2d():
            return jax.nn.standardize(x, (0, 1, 2)) * own[0] + own[1]
        case nn.MaxPool2d():
            return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        case nn.Flatten():
            return x.reshape(len(x), -1)
    return jnp.tanh(x) if isinstance(layer, nn.Tanh) else jax.nn.relu(x)


def step_for(
    model: nn.Module, x: Tensor, y: Tensor, period: int, rate: float, momentum: float, damping: float
) -> Callable[[], None]:
    layers = [layer for layer in model.modules() if not isinstance(layer, nn.Sequential)]

    def loss_fn(params: list[list[Any]], batch: tuple[Any, Any]) -> Any:
        z, targets = batch
        for layer, own in zip(layers, params, strict=True):
            z = _apply(layer, own, z)
        if y.is_floating_point():
            kfac_jax.register_sigmoid_cross_entropy_loss(z, targets)
            return (jax.nn.softplus(z) - z * targets).sum() / len(z)
        kfac_jax.register_softmax_cross_entropy_loss(z, targets)
        return -jnp.take_along_axis(jax.nn.log_softmax(z), targets[:, None], 1).mean()

    optimizer = kfac_jax.Optimizer(
        jax.value_and_grad(loss_fn),
        l2_reg=0.0,
        estimation_mode="fisher_gradients",
        inverse_update_period=period,
        num_burnin_steps=0,
        norm_constraint=1e-3,
    )
    batch = jnp.asarray(x.movedim(1, -1).cpu().numpy()), jnp.asarray(y.cpu().numpy())
    params, key, count = [_parameters(layer) for layer in layers], jax.random.PRNGKey(0), 0
    state = optimizer.init(params, key, batch)

    def step() -> None:
        nonlocal params, state, count
        rates = {"learning_rate": rate, "momentum": momentum, "damping": damping}
        params, state, _ = optimizer.step(params, state, key, batch=batch, global_step_int=count, **rates)
        count += 1
        jax.block_until_ready(params)

    return step
