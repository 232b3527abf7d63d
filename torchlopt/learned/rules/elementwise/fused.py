"""A rule's in-place step on the kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlopt._distributed import is_sharded, local, ranks_of_rows
from torchlopt._precision import no_autocast
from torchlopt._tree import Tree, flatten_quickly, tree_map
from torchlopt.learned.guard import Guard
from torchlopt.learned.rule import Theta, check_needs
from torchlopt.learned.rules.elementwise import choice
from torchlopt.learned.rules.elementwise.operands import Operand
from torchlopt.learned.rules.elementwise.passes import Backend, Passes
from torchlopt.learned.rules.elementwise.steering import Situation, Steering
from torchlopt.learned.tensorwise import State


class Row(NamedTuple):
    """One parameter's share of a step. `state` is the step's own dict, which it may change."""

    param: Tensor
    grad: Tensor
    state: State
    lr: float
    weight_decay: float


class FusedStep:
    """A transform's `step_`. It returns NotImplemented for tensors that the kernels do not serve.

    With `particle_axes`, theta, the parameters and the state all have that many leading axes, over
    which the optimizers are independent. `over_particles` then maps a function over one such axis.
    """

    _steps_shards = True

    def __init__(
        self,
        rule: Any,
        theta: Theta,
        particle_axes: int = 0,
        over_particles: Callable[[Any], Any] = lambda function: function,
    ) -> None:
        self._rule, self._theta, self._particle_axes = rule, theta, particle_axes
        self._over_particles = over_particles
        self._prepared: dict[torch.device, Theta] = {}

    @torch.no_grad()
    def __call__(
        self,
        grads: Tree,
        state: Tree,
        params: Tree,
        *,
        lr: Tree = None,
        weight_decay: Tree = None,
        loss: Tensor | float | None = None,
        guard: Guard | None = None,
        backend: Backend | None = None,
        **extra: Any,
    ) -> Tree:
        check_needs(self._rule, loss=loss)
        params, spec = flatten_quickly(params)
        backend = backend or self._backend_for([local(param) for param in params])
        if backend is None or (any(map(is_sharded, params)) and not (self._steps_shards and ranks_of_rows(params))):
            return NotImplemented
        tensors = [dict(entries) for entries in spec.flatten_up_to(state["tensors"])]
        lrs = [1.0] * len(params) if lr is None else spec.flatten_up_to(lr)
        decays = [0.0] * len(params) if weight_decay is None else spec.flatten_up_to(weight_decay)
        rows = [row for row in map(Row, params, spec.flatten_up_to(grads), tensors, lrs, decays) if row.param.numel()]
        taken: Tensor | bool = True
        model = state["model"]
        if rows:
            with no_autocast(params[0].device):
                taken, model = self._run(backend, rows, state, None if loss is None else torch.as_tensor(loss), guard)
        if taken is False:
            return state
        return {"count": state["count"] + taken, "model": model, "tensors": spec.unflatten(tensors)}

    def _backend_for(self, params: Sequence[Tensor]) -> Backend | None:
        return choice.backend_for(self._rule, params)

    def _run(
        self, backend: Backend, rows: list[Row], state: Tree, loss: Tensor | None, guard: Guard | None
    ) -> tuple[Tensor | bool, State]:
        """Whether the step was taken, which on a GPU only the device knows, and the model's next state."""
        rule, prepared = self._rule, self._prepared_on(rows[0].param.device)
        operands = [Operand(rule._features, self._particle_axes, *row) for row in rows]
        with backend(rule._features, rule._network_shape, operands, prepared["decays"], rule._reads) as passes:
            finite = passes.sum_squares()
            shards = ranks_of_rows([rows[0].param])
            if shards is not None:
                finite = passes.join_sums(shards, finite)
            taken = True if guard is None else guard.allows(finite, loss)
            if taken is False:
                return False, state["model"]
            passes.accumulate(taken)
            if shards is not None:
                shards.sum_([passes.moments])
            steering = self._steering(prepared, passes, rows, state, loss, taken)
            passes.apply(steering.networks, steering.gains)
        leading = state["count"].shape
        for key, values in steering.controller.items():
            for row, value in zip(rows, self._unflat(values, leading).unbind(len(leading)), strict=True):
                row.state[key] = value
        return taken, {key: self._unflat(value, leading) for key, value in steering.model.items()}

    def _steering(
        self, prepared: Theta, passes: Passes, rows: list[Row], state: Tree, loss: Tensor | None, taken: Tensor | bool
    ) -> Steering:
        """Run the controller. If the device refuses the step, its state stays as it was."""
        before = self._situation(rows, state, loss, passes.statistics())
        after: Steering = self._over_particles(self._rule._steer)(prepared, before)
        if not isinstance(taken, Tensor):
            return after
        old = before.model, {key: before.controller[key] for key in after.controller}
        return Steering(*after[:2], *tree_map(lambda new, old: torch.where(taken, new, old), after[2:], old))

    def _situation(self, rows: list[Row], state: Tree, loss: Tensor | None, statistics: dict[str, Tensor]) -> Situation:
        device, axes, count = rows[0].param.device, self._particle_axes, self._flat(state["count"])

        def ready(tensor: Tensor) -> Tensor:
            return self._flat(tensor.to(device, torch.float32, non_blocking=device.type != "cpu"))

        controller = {
            key: ready(torch.stack([row.state[key] for row in rows], axes)) for key in self._rule._controller_keys
        }
        model = {key: ready(value) for key, value in state["model"].items()}
        statistics = statistics if axes else {name: value[0] for name, value in statistics.items()}
        read_loss = ready(loss.reshape(state["count"].shape)) if loss is not None and self._rule.needs_loss else count
        return Situation(count, model, read_loss, controller, statistics)

    def _prepared_on(self, device: torch.device) -> Theta:
        if device not in self._prepared:
            theta = {name: self._flat(value.detach().to(device, torch.float32)) for name, value in self._theta.items()}
            self._prepared[device] = self._over_particles(self._rule._prepare)(theta)
        return self._prepared[device]

    def _flat(self, tensor: Tensor) -> Tensor:
        """`tensor` with its particle axes, if any, joined into one."""
        return tensor.flatten(0, self._particle_axes - 1) if self._particle_axes else tensor

    def _unflat(self, tensor: Tensor, leading: torch.Size) -> Tensor:
        return tensor.unflatten(0, leading) if leading else tensor
