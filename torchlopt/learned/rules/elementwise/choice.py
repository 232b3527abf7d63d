"""Which kernel, if any, steps a list of parameters."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchlopt._tree import tree_map
from torchlopt.learned.kernels import loader
from torchlopt.learned.rules.elementwise.cpu import CPUPasses
from torchlopt.learned.rules.elementwise.operands import STORAGE
from torchlopt.learned.rules.elementwise.passes import Backend

# A subclass may have no memory of its own, or a meaning that raw pointers would bypass.
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_TRITON_MAX_ELEMENTS = 2**30


def backend_for(rule: Any, params: Sequence[Tensor]) -> Backend | None:
    """The passes that can step all of `params`, or None if the plain path must."""
    if not params or not all(type(param) in _PLAIN_TYPES and param.dtype in STORAGE for param in params):
        return None
    if all(param.is_cpu for param in params):
        return CPUPasses if loader.library() else None
    device = params[0].device
    if device.type == "cuda" and all(
        param.device == device and param.numel() <= _TRITON_MAX_ELEMENTS for param in params
    ):
        return checked_triton(rule, device)
    return None


@functools.cache
def checked_triton(rule: Any, device: torch.device) -> Backend | None:
    """The Triton kernels, if on this device they compile and agree with the plain path. If not, warn, once."""
    try:
        from torchlopt.learned.rules.elementwise.cuda.passes import TritonPasses

        _check_against_plain_path(rule, device, TritonPasses)
    except Exception as error:
        warnings.warn(
            f"torchlopt's Triton kernel cannot run {rule.name} on {device}, so its plain torch code runs, which is "
            f"many times slower. The cause: {type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    return TritonPasses


def _check_against_plain_path(rule: Any, device: torch.device, backend: Backend) -> None:
    key = torch.Generator().manual_seed(0)
    transform = rule.opt_fn({name: value.float() for name, value in rule.init(key).items()})

    def draw() -> list[Tensor]:
        return [
            torch.randn(shape, generator=key, dtype=torch.float32, device="cpu")
            for shape in ((37, 70), (5, 4, 3, 2), (9,))
        ]

    # The truth is computed on the CPU in float64, where TF32 cannot blur it.
    params = draw()
    expected = [param.double() for param in params]
    state, params = transform.init(expected, num_steps=10), [param.to(device) for param in params]
    fused_state = transform.init(params, num_steps=10)
    for _ in range(2):
        grads = draw()
        updates, state = transform.update(grads, state, expected, loss=1.0)
        # A large lr lifts the step, whatever the rule's multipliers, above the parameters' rounding.
        lr = [0.1 / max(float(update.abs().max()), 1e-12) for update in updates]
        expected = tree_map(lambda param, size, update: param + size * update, expected, lr, updates)
        on_device = [grad.to(device) for grad in grads]
        fused_state = transform.step_(on_device, fused_state, params, lr=lr, loss=1.0, backend=backend)
    torch.testing.assert_close([param.cpu().double() for param in params], expected, rtol=0, atol=2e-3)
