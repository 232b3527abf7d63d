"""`Celo2`: VeLO's MLP with no controller, whose output is orthogonalised."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchlopt._checks import check_not_negative
from torchlopt._precision import widen
from torchlopt._tree import Tree
from torchlopt.learned.guard import Guard, all_finite
from torchlopt.learned.layout import axes_of_state
from torchlopt.learned.rule import Rule, Theta, Weight, cast, constant, truncated_normal
from torchlopt.learned.rules.elementwise.base import PerElementRule
from torchlopt.learned.rules.elementwise.fused import FusedStep, Row
from torchlopt.learned.rules.elementwise.operands import Operand
from torchlopt.learned.rules.elementwise.passes import Backend
from torchlopt.learned.rules.elementwise.steering import Situation, Steering
from torchlopt.learned.rules.elementwise.velo import BLOCK_ORDER, packed_network
from torchlopt.learned.rules.features import Features, Kind
from torchlopt.learned.rules.layers import (
    NetworkShape,
    check_network_size,
    mlp_layers,
    mlp_weights,
    run_at_each_element,
    unpack,
)
from torchlopt.learned.tensorwise import Leaf, Marks, Run, State, Stepped
from torchlopt.linalg import orthogonalise
from torchlopt.transform.base import apply_update_
from torchlopt.transform.rules import adam

_LAYER_KEY = "dense_{leaf}.{layer}"
_ADAM = adam(1.0, b1=0.9, b2=0.95)


@dataclass(frozen=True)
class Celo2(PerElementRule):
    """Celo2 (2026), as PyLO runs it. It needs neither the loss nor `num_steps`, but `lr` must be tuned.

        update = -lr * (normalise(orthogonalise(MLP(inputs))) + weight_decay * p)

    A convolution counts as one matrix of channels at each position of its window. Vectors, scalars and
    tensors marked as embeddings get AdamW. Under `LearnedOptimizer`, `lr` and `weight_decay` are the
    defaults of that optimizer's own.

    Args:
        hidden_size: Units in each hidden layer.
        hidden_layers: The number of hidden layers.
        lr: The RMS of a matrix's step.
        weight_decay: Decoupled, and multiplied by `lr`.
    """

    hidden_size: int = 8
    hidden_layers: int = 2
    lr: float = 1e-3
    weight_decay: float = 0.0

    name: ClassVar[str] = "celo2"
    _features: ClassVar[Features] = Features(Kind.VELO, grad_clip=1000.0, rms_eps=1e-8, norm_eps=1e-9)

    def __post_init__(self) -> None:
        check_network_size(self.hidden_size, self.hidden_layers)
        check_not_negative("lr", self.lr)
        check_not_negative("weight_decay", self.weight_decay)

    @property
    def _network_shape(self) -> NetworkShape:
        return NetworkShape(self.hidden_size, self.hidden_layers, exp_mult=0.0)

    def _as_drop_in(self) -> tuple[Rule, float, float]:
        return dataclasses.replace(self, lr=1.0, weight_decay=0.0), self.lr, self.weight_decay

    def _weights(self) -> dict[str, Weight]:
        size, widths = self.hidden_size, self._features.widths
        first = {
            f"w0.{number}": truncated_normal((widths[block], size), 30) for number, block in enumerate(BLOCK_ORDER)
        }
        return first | {"b0": constant(0.0, (size,))} | mlp_weights(_LAYER_KEY, [*[size] * self.hidden_layers, 3])

    def _init_tensor(self, theta: Theta, param: Tensor, marks: Marks) -> State:
        if param.ndim < 2 or marks.embedding:
            return _ADAM.init(param)
        # Whether an entry is there is known without reading the device, and under vmap.
        layout = {"channels_come_last": param.new_ones(())} if marks.jax_layout else {}
        return super()._init_tensor(theta, param, marks) | layout

    def _prepare(self, theta: Theta) -> Theta:
        blocks, bias = [theta[f"w0.{number}"] for number in range(len(BLOCK_ORDER))], theta["b0"]
        network = packed_network(self._features, blocks, bias, mlp_layers(theta, _LAYER_KEY, self.hidden_layers))
        decays = torch.tensor([0.9, 0.99, 0.999, 0.95, 0.9, 0.99, 0.999], dtype=bias.dtype, device=bias.device)
        return {"network": network, "decays": decays}

    def _steer(self, prepared: Theta, situation: Situation) -> Steering:
        return Steering(prepared["network"].unsqueeze(0), torch.ones_like(prepared["decays"][:1]), {}, {})

    def _steps(self, theta: Theta, leaves: list[Leaf], run: Run) -> tuple[list[Stepped], State]:
        prepared = self._prepare(theta)
        directions = [self._descent(cast(prepared, leaf.param), *leaf) for leaf in leaves]
        return [
            (self.lr * (direction + self.weight_decay * leaf.param), state)
            for leaf, (direction, state) in zip(leaves, directions, strict=True)
        ], {}

    def _descent(self, prepared: Theta, grad: Tensor, param: Tensor, state: State) -> Stepped:
        """One tensor's step before `lr` and the decay."""
        if "mu" in state:
            update, state = _ADAM.update(grad.clamp(-1000, 1000), state)
            return -update, state
        axes = _channel_axes(param.ndim, state)
        inputs, accumulators = self._features.advance(grad, param, state, prepared["decays"])
        inputs = [_normalised(block, (axes[0] + 1, axes[1] + 1)) for block in inputs]
        layers = unpack(prepared["network"], self._network_shape.sizes(self._features.count))
        matrices = run_at_each_element(layers, inputs, param.shape)[0].movedim(axes, (-2, -1))
        return _normalised(orthogonalise(matrices), (-2, -1)).movedim((-2, -1), axes), state | accumulators

    def _fused_step(self, theta: Theta, **options: Any) -> FusedStep:
        return _FusedCelo2(self, theta, **options)


class _FusedCelo2(FusedStep):
    """The kernels write the MLP's output, and torch finishes the step."""

    # Orthogonalisation needs whole matrices.
    _steps_shards = False

    def _run(
        self, backend: Backend, rows: list[Row], state: Tree, loss: Tensor | None, guard: Guard | None
    ) -> tuple[Tensor | bool, State]:
        if guard is not None and not guard.allows(all_finite([row.grad for row in rows]), loss):
            return False, {}
        rule, leading, prepared = self._rule, state["count"].shape, self._prepared_on(rows[0].param.device)
        channels = [self._matrix_axes(row) for row in rows]
        operands = [
            Operand(rule._features, len(leading), *row, matrix_axes=axes)
            for row, axes in zip(rows, channels, strict=True)
            if axes
        ]
        if operands:
            with backend(rule._features, rule._network_shape, operands, prepared["decays"]) as passes:
                passes.sum_squares()
                passes.accumulate(True)
                passes.apply(prepared["network"], torch.ones_like(prepared["decays"][..., 0]))
        descent, outputs = rule._descent, (operand.output for operand in operands if operand.output is not None)
        for _ in leading:
            descent = torch.func.vmap(descent)
        for row, axes in zip(rows, channels, strict=True):
            if axes:
                matrices = _normalised(orthogonalise(next(outputs)), (-2, -1))
                update = matrices.movedim((-2, -1), tuple(axis + len(leading) for axis in axes))
            else:
                own = {key: self._unflat(value, leading) for key, value in prepared.items()}
                direction, stepped = descent(own, widen(row.grad).float(), widen(row.param), row.state)
                update = -direction
                row.state.update(stepped)
            decay = rule.weight_decay + (row.weight_decay / rule.lr if row.weight_decay and rule.lr else 0)
            apply_update_(row.param, update, row.lr * rule.lr, decay)
        return True, {}

    def _matrix_axes(self, row: Row) -> tuple[int, int] | None:
        """The channel axes, if the kernels can take the tensor. They need those to be the factored ones too."""
        if "mu" in row.state:
            return None
        skip = self._particle_axes
        axes = _channel_axes(row.param.ndim - skip, row.state)
        factored = axes_of_state(
            row.param.shape[skip:], *(row.state[key].shape[skip + 1 :] for key in ("row", "column"))
        )
        return axes if sorted(factored) == list(axes) else None


def _channel_axes(rank: int, state: State) -> tuple[int, int]:
    return (rank - 2, rank - 1) if "channels_come_last" in state else (0, 1)


def _normalised(x: Tensor, axes: tuple[int, int]) -> Tensor:
    return x * (1e-9 + x.square().mean(axes, keepdim=True)).rsqrt()
