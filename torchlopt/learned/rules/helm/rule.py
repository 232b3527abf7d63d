"""Helm as a pure function, which `grad` and `vmap` go through and its kernels are tested against."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torchlopt._checks import check_count
from torchlopt.learned.kernels.interface import Backend, Kernel
from torchlopt.learned.rule import Theta, Weight
from torchlopt.learned.rules.helm import controller, shards, whitening
from torchlopt.learned.rules.helm.controller import (
    CLIP,
    INPUTS,
    OUTPUTS,
    TINY,
    Controls,
    Means,
    Signals,
    network_weights,
)
from torchlopt.learned.rules.helm.cpu import MAX_HIDDEN_SIZE, CPUHelm
from torchlopt.learned.rules.helm.in_place import TorchHelm
from torchlopt.learned.rules.helm.shapes import checked_matrix_shape, matrix_shape, state_shapes
from torchlopt.learned.tensorwise import Leaf, Marks, Run, State, Stepped, TensorwiseRule


class _Stack(NamedTuple):
    """The tensors of one shape, along a first axis. On a GPU this saves most of the launches."""

    places: list[int]
    grads: Tensor
    params: Tensor
    history: Tensor
    factors: Tensor
    signals: Tensor


@dataclass(frozen=True)
class Helm(TensorwiseRule):
    """Kronecker-whitened momentum, whose step size and other settings a small network chooses for each tensor.

    It needs `num_steps`, and no learning rate, schedule or loss. Fresh weights give a hand-made rule.

    Args:
        hidden_size: Of the controller.
    """

    name: ClassVar[str] = "helm"
    needs_num_steps: ClassVar[bool] = True
    _last_step: ClassVar[str | None] = "num_steps"
    _starts_from_shapes: ClassVar[bool] = True
    _has_kernels: ClassVar[bool] = True
    # The side of a factor's diagonal blocks: a power of 2, from 16.
    _block: ClassVar[int] = 64

    hidden_size: int = 12

    def __post_init__(self) -> None:
        check_count("hidden_size", self.hidden_size, maximum=MAX_HIDDEN_SIZE)

    def _weights(self) -> dict[str, Weight]:
        return network_weights(INPUTS, self.hidden_size, OUTPUTS)

    def _kernel(self, backend: Backend) -> type[Kernel]:
        if backend == "triton":
            from torchlopt.learned.rules.helm.cuda.kernel import TritonHelm

            return TritonHelm
        return CPUHelm if backend == "cpu" else TorchHelm

    def _sharded_axis(self, name: str, state: State, shape: torch.Size, axis: int) -> int | None:
        return shards.sharded_axis(name, state, shape, axis)

    def _unshared_parts(self, param: Tensor, state: State) -> list[tuple[Tensor, slice]]:
        return shards.unshared_parts(param, state, self._block)

    def _init_model(self, theta: Theta, num_steps: Any) -> State:
        return {"num_steps": torch.as_tensor(num_steps).to(theta["output/b"])}

    def _init_tensor(self, theta: Theta, param: Tensor, marks: Marks) -> State:
        rows, columns = matrix_shape(param.shape, marks.jax_layout) if param.numel() else (1, 0)
        return {
            name: whitening.first_factors(rows, columns, self._block, param)
            if name == "factors" and rows > 1
            else param.new_zeros(shape)
            for name, shape in state_shapes(rows, columns, self._block).items()
        }

    def _steps(self, theta: Theta, leaves: list[Leaf], run: Run) -> tuple[list[Stepped], State]:
        stacks, num_steps = _stacks(leaves, self._block), run.state["num_steps"]

        def joined(parts: list[Tensor]) -> Tensor:
            return torch.cat([part.to(num_steps) for part in parts])

        means = Means(*joined([_means(stack) for stack in stacks]).unbind(1))
        signals = controller.observed(Signals(*joined([each.signals for each in stacks]).unbind(1)), means, num_steps)
        sides = joined([_sides(stack) for stack in stacks])
        controls = controller.controls(theta, signals, means, sides, run.steps_taken, num_steps)
        counts, stepped = [len(stack.places) for stack in stacks], {}
        shares = (torch.stack(record, 1).split(counts) for record in (signals, controls))
        for stack, own_signals, own_controls in zip(stacks, *shares, strict=True):
            steps, state = _step(
                stack,
                Signals(*own_signals.to(stack.params).unbind(1)),
                Controls(*own_controls.to(stack.params).unbind(1)),
                run.steps_taken.to(stack.params.device),
                self._block,
            )
            for row, place in enumerate(stack.places):
                own = {name: value[row] for name, value in state.items()}
                stepped[place] = steps[row].reshape(leaves[place].param.shape), own
        return [stepped[place] for place in range(len(leaves))], run.state


def _stacks(leaves: list[Leaf], block: int) -> list[_Stack]:
    groups: dict[Any, list[int]] = {}
    for place, (_, param, state) in enumerate(leaves):
        matrix = checked_matrix_shape(param, state, block)
        groups.setdefault((matrix, param.dtype, param.device), []).append(place)
    return [
        _Stack(
            places,
            torch.stack([leaves[place].grad.reshape(matrix) for place in places]),
            controller.moderate(torch.stack([leaves[place].param.reshape(matrix) for place in places])),
            *(torch.stack([leaves[place].state[name] for place in places]) for name in _Stack._fields[3:]),
        )
        for (matrix, _, _), places in groups.items()
    ]


def _sides(stack: _Stack) -> Tensor:
    """Filled on the device, since a copy from the host would wait for it."""
    count, *sides = stack.params.shape
    return torch.stack([torch.full((count,), side, device=stack.params.device) for side in sides], 1)


def _means(stack: _Stack) -> Tensor:
    grads, (momentum, direction) = stack.grads, stack.history.unbind(1)
    pairs = (grads, grads), (stack.params, stack.params), (grads, momentum), (grads, direction)
    return torch.stack([_mean(left * right) for left, right in pairs], 1)


def _step(stack: _Stack, signals: Signals, controls: Controls, count: Tensor, block: int) -> Stepped:
    grads = stack.grads * _each((signals.grad_square + TINY).rsqrt())
    momentum = torch.lerp(stack.history[:, 0], grads, _each(controls.momentum_rate))
    ahead = torch.lerp(momentum, grads, _each(controls.lookahead))
    if grads.shape[1] == 1:
        factors = torch.lerp(stack.factors, grads.square(), _each(controls.moments_rate))
        direction = ahead * (factors + _each(controls.damping)).rsqrt()
    else:
        refresh = controller.is_refresh_due(signals, count)
        factors = whitening.update_factors(
            stack.factors, grads, controls.moments_rate, controls.damping, refresh, block
        )
        direction = whitening.whiten(*whitening.sides(factors[:, 1], grads.shape[1], grads.shape[2], block), ahead)
    direction = (direction * _each((_mean(direction.square()) + 1e-20).rsqrt())).clamp(-CLIP, CLIP)
    signals = controller.after_step(signals, _mean(momentum.square()), _mean(momentum * direction))
    step = controller.gated_step(controls.step, signals.momentum_square)
    steps = _each(step) * (direction + _each(controls.decay) * stack.params)
    state = {"history": torch.stack([momentum, direction], 1), "factors": factors, "signals": torch.stack(signals, 1)}
    return steps, state


def _mean(matrices: Tensor) -> Tensor:
    return matrices.mean((1, 2))


def _each(values: Tensor) -> Tensor:
    return values[:, None, None]
