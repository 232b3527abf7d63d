"""Checking a kernel against the pure rule, on small tensors that run the same programs as the user's."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from torchlopt._distributed import local
from torchlopt._precision import check_supported, no_autocast
from torchlopt._tree import tree_flatten_named, tree_map
from torchlopt.learned.kernels.bound import BoundKernel
from torchlopt.learned.kernels.interface import STORAGE, Binding, Kernel, Sample
from torchlopt.learned.rule import Theta
from torchlopt.optim.step_sizes import StepSizes

# Of a step or of an entry of the state. Products rounded to TF32 stay under half of it.
TOLERANCE = 0.05
# The third is the first at which all of Helm's signals have a past.
_STEPS = 3


def samples_of(kind: type[Kernel], binding: Binding, grads: list[Tensor]) -> list[Sample]:
    """Small tensors on which `kind` launches all that it would for this binding."""
    samples: list[Sample] = []
    for param, grad, state in zip(binding.params, grads, binding.states, strict=True):
        check_supported(grad)
        is_strided = not local(param).is_contiguous() and kind.steps_in_place(binding, param)
        whole = Sample(
            tuple(param.shape[binding.particle_axes :]),
            param.dtype,
            grad.dtype if grad.dtype in STORAGE else torch.float32,
            axis_order=param.dim_order() if is_strided and not binding.particle_axes else None,
            is_misaligned=any(local(each).data_ptr() % 16 for each in (param, grad)),
            is_sparse=param.is_leaf and param.grad is not None and param.grad.is_sparse,
        )
        samples += kind.shrink(binding, whole, state)
    return list(dict.fromkeys(samples))


def weights_of(binding: Binding) -> Theta:
    """The first particle's, on the host. Fresh weights have layers of zeros, which would hide all before them."""
    key, theta = Generator().manual_seed(0), {}
    for name, value in binding.theta.items():
        own = value.detach()[(0,) * binding.particle_axes].to("cpu", torch.float32)
        theta[name] = own if own.any() or not own.ndim else _normal(own.shape, key) / 10
    return theta


@torch.no_grad()
def largest_error(
    kind: type[Kernel], rule: Any, theta: Theta, samples: Sequence[Sample], device: torch.device
) -> float:
    """Of any step or entry of the state, relative to its size. Above `TOLERANCE` it raises, and says where."""
    with torch.device("cpu"), no_autocast(device):
        errors = _errors(kind, rule, theta, samples, device)
    where, error = max(errors, key=lambda each: math.inf if math.isnan(each[1]) else each[1])
    if not error <= TOLERANCE:
        raise ValueError(f"{where} differs from the plain rule's by {error:.1%}")
    return error


def _errors(
    kind: type[Kernel], rule: Any, theta: Theta, samples: Sequence[Sample], device: torch.device
) -> list[tuple[str, float]]:
    key, transform, errors = Generator().manual_seed(0), rule.opt_fn(theta), []
    named = {str(number): sample for number, sample in enumerate(samples)}
    params = {name: _lay_out(_normal(each.shape, key), each, each.dtype, device) for name, each in named.items()}
    marks = {mark: [name for name in named if mark in named[name].marks] for each in samples for mark in each.marks}
    # Only in a pretrained table does the pure rule, which takes dense gradients, leave idle rows as sparse ones do.
    pretrained = {name: True for name in named if named[name].is_sparse}
    packing = {name: each.packing for name, each in named.items()}
    state = transform.init(params, num_steps=10, pretrained=pretrained, packing=packing, **marks)
    sizes = StepSizes(list(params.values()), range(len(params)), len(params))
    binding = Binding(
        rule, theta, list(params.values()), list(state["tensors"].values()), state["model"], state["count"], sizes
    )
    trends, bound = {name: _normal(each.shape, key) for name, each in named.items()}, None
    for step in range(_STEPS):
        grads = {name: _gradient(trends[name], each, key, device) for name, each in named.items()}
        bound = bound or BoundKernel(kind, binding, list(grads.values()))
        state["count"], loss = binding.count, torch.tensor(0.9**step, dtype=torch.float32, device=device)
        # Each step of the truth starts where the kernel stands, so that rounding does not add up.
        # An entry in bfloat16 stays so, to be rounded by the same draws.
        (before, exact_grads), old_state = _exact((params, grads)), _exact(state, but=torch.bfloat16)
        updates, expected = transform.update(exact_grads, old_state, before, loss=0.9**step)
        # A large lr lifts the step, whatever the rule's multipliers, above the parameters' rounding.
        rates = {name: 1 / max(float(update.square().mean().sqrt()), 1e-12) for name, update in updates.items()}
        sizes.update([{"lr": rate, "weight_decay": 0.0} for rate in rates.values()])
        bound.kernel.rows = {int(name): _listed_rows(grads[name]) for name in pretrained}
        bound.step(binding.params, list(grads.values()), loss)
        for name, sample in named.items():
            change = rates[name] * updates[name]
            rounding = torch.finfo(sample.dtype).eps * (before[name] + change).norm()
            excess = (_exact(params[name]) - before[name] - change).norm() - rounding
            errors.append((f"step {step + 1} of {sample}", float(excess.clamp_min(0) / (change.norm() + 1e-6))))
        paths, wanted, spec = tree_flatten_named(expected)
        for path, truth, found in zip(paths, wanted, spec.flatten_up_to(_exact(state)), strict=True):
            errors.append((f"after step {step + 1}, the state's {path}", _state_error(found.double(), truth.double())))
    return errors


def _state_error(found: Tensor, truth: Tensor) -> float:
    if truth.ndim < 2:
        # A controller's numbers each have a meaning of their own, and may lie near 0 by chance.
        return float(((found - truth).abs() / (truth.abs() + 0.1)).max())
    return float((found - truth).norm() / (truth.norm() + 1e-30))


def _normal(shape: Sequence[int], key: Generator) -> Tensor:
    return torch.randn(shape, generator=key, dtype=torch.float32, device="cpu")


def _gradient(trend: Tensor, sample: Sample, key: Generator, device: torch.device) -> Tensor:
    """Some entries are masked, and the rest agree in part from step to step."""
    values = trend + _normal(trend.shape, key)
    values.view(-1)[3::7] = 0
    if sample.is_sparse:
        values[1::2] = 0
    return _lay_out(values, sample, sample.grad_dtype, device)


def _listed_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    return torch.arange(0, len(grad), 2, device=grad.device), grad[::2].contiguous()


def _lay_out(values: Tensor, sample: Sample, dtype: torch.dtype, device: torch.device) -> Tensor:
    strides = (torch.empty_permuted(sample.shape, sample.axis_order) if sample.axis_order else values).stride()
    memory = torch.empty(values.numel() + 1, dtype=dtype, device=device)
    return memory.as_strided(sample.shape, strides, int(sample.is_misaligned)).copy_(values)


def _exact(tree: Any, but: torch.dtype | None = None) -> Any:
    """On the CPU in float64, where TF32 cannot blur the truth. Some devices have no float64 to convert in."""

    def exact(x: Tensor) -> Tensor:
        return x.cpu().to(torch.float64 if x.is_floating_point() and x.dtype is not but else x.dtype, copy=True)

    return tree_map(exact, tree)
