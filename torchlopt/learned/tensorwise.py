"""The frame of every built-in rule: state for each tensor, state for the model, and a count of steps."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchlopt._checks import check_count
from torchlopt._distributed import Ranks
from torchlopt._precision import no_autocast, widen
from torchlopt._tree import Tree, tree_flatten, tree_flatten_named
from torchlopt.learned.kernels.interface import Backend, Kernel
from torchlopt.learned.kernels.steps import InPlaceStep
from torchlopt.learned.layout import marked, marked_either_way
from torchlopt.learned.rule import DeclaredRule, Theta, cast, check_needs, rule_name
from torchlopt.transform.base import Transform
from torchlopt.transform.schedules import new_counter

State: TypeAlias = dict[str, Tensor]


class Marks(NamedTuple):
    """What a user has said of one tensor. `packing` is how its state is to save memory, in its rule's own terms."""

    jax_layout: bool
    embedding: bool
    output: bool = False
    stack: bool = False
    pretrained: bool | None = None
    packing: Any = None


class Leaf(NamedTuple):
    """One tensor at one step, in its working dtype. `settings` is its group's row of `Plan.rule_settings`."""

    grad: Tensor
    param: Tensor
    state: State
    settings: Tensor | None = None


class Run(NamedTuple):
    """What all tensors share at one step."""

    steps_taken: Tensor
    state: State
    loss: Tensor


Stepped: TypeAlias = tuple[Tensor, State]


class TensorwiseRule(DeclaredRule):
    """Its state is `{"count": steps taken, "model": shared state, "tensors": each parameter's state}`.

    A rule that treats tensors one by one writes `_step`; one that couples them writes `_steps`. Both give
    what is subtracted from the parameter. Tensors with no elements never reach them.
    """

    _has_kernels: ClassVar[bool] = False
    # Whether its state is shared out by rows however the parameters are split.
    _shards_by_rows: ClassVar[bool] = False
    # The entries of a tensor's state that hold a few numbers, whatever its shape.
    _controller_keys: ClassVar[tuple[str, ...]] = ()
    # Those that may have a dtype of their own.
    _packed_keys: ClassVar[tuple[str, ...]] = ()

    def _init_tensor(self, theta: Theta, param: Tensor, marks: Marks) -> State:
        return {}

    def _init_model(self, theta: Theta, num_steps: Any) -> State:
        return {}

    def _step(self, theta: Theta, leaf: Leaf, count: Tensor) -> Stepped:
        raise TypeError(f"{type(self).__name__} defines neither _step nor _steps.")

    def _steps(self, theta: Theta, leaves: list[Leaf], run: Run) -> tuple[list[Stepped], State]:
        return [self._step(cast(theta, leaf.param), leaf, run.steps_taken) for leaf in leaves], run.state

    def _fused_step(self, theta: Theta, **options: Any) -> InPlaceStep | None:
        """The step on a compiled kernel, if the rule has one. The options are `InPlaceStep`'s."""
        return InPlaceStep(self, theta, **options) if self._has_kernels else None

    def _kernel(self, backend: Backend) -> type[Kernel] | None:
        """The rule's kernel for `backend`. Triton is imported only when it is asked for."""
        return None

    def _sharded_axis(self, name: str, state: State, shape: torch.Size, axis: int) -> int | None:
        """The axis of `state[name]` that is split where `axis` of a parameter of this `shape` is, if any.

        An entry that is not the controller's ends in the parameter's axes, of which it may have averaged some away.
        """
        sides = state[name].shape
        leading = len(sides) - len(shape)
        if name in self._controller_keys or leading < 0 or sides[leading + axis] != shape[axis]:
            return None
        return (
            leading + axis
            if all(side in (1, full) for side, full in zip(sides[leading:], shape, strict=True))
            else None
        )

    def _unshared_parts(self, param: Tensor, state: State, ranks: Ranks) -> list[tuple[Tensor, slice]]:
        """Vectors in a sharded parameter's state that every rank holds, and the part that this one keeps up to date."""
        return []

    def _transform(self, theta: Theta) -> Transform:
        def init(
            params: Tree,
            *,
            num_steps: int | Tensor | None = None,
            jax_layout: bool | Collection[str] = False,
            embedding: bool | Collection[str] = False,
            output: bool | Collection[str] = False,
            stack: bool | Collection[str] = False,
            pretrained: bool | Mapping[str, bool] | None = None,
            packing: Tree = None,
        ) -> Tree:
            check_needs(self, num_steps=num_steps)
            if num_steps is not None and not isinstance(num_steps, Tensor):
                check_count("num_steps", num_steps)
            names, leaves, spec = tree_flatten_named(params)
            given = {"jax_layout": jax_layout, "embedding": embedding, "output": output, "stack": stack}
            flags = [marked(names, value, keyword) for keyword, value in given.items()]
            packings = [None] * len(names) if packing is None else spec.flatten_up_to(packing)
            marks = map(Marks, *flags, marked_either_way(names, pretrained, "pretrained"), packings)
            own_theta = cast(theta, _widest(leaves))
            tensors = [
                self._init_tensor(cast(own_theta, leaf), leaf, own._replace(jax_layout=own.jax_layout or own.embedding))
                for leaf, own in zip(map(widen, leaves), marks, strict=True)
            ]
            model = self._init_model(own_theta, num_steps)
            return {"count": new_counter(leaves), "model": model, "tensors": spec.unflatten(tensors)}

        def update(
            grads: Tree, state: Tree, params: Tree = None, *, loss: Tensor | float | None = None, settings: Tree = None
        ) -> tuple[Tree, Tree]:
            if params is None:
                raise ValueError(f"{rule_name(self)} reads the parameters. Call update(grads, state, params).")
            check_needs(self, loss=loss)
            with no_autocast(state["count"].device):
                return self._update(theta, grads, state, params, loss, settings)

        return Transform(init, update, name=rule_name(self), step_=self._fused_step(theta))

    def _update(
        self, theta: Theta, grads: Tree, state: Tree, params: Tree, loss: Any, settings: Tree
    ) -> tuple[Tree, Tree]:
        params, spec = tree_flatten(params)
        params, tensors, model = (
            [widen(param) for param in params],
            spec.flatten_up_to(state["tensors"]),
            state["model"],
        )
        updates = [widen(grad).to(param.dtype) for grad, param in zip(spec.flatten_up_to(grads), params, strict=True)]
        for grad, param in zip(updates, params, strict=True):
            if grad.shape != param.shape:
                raise ValueError(
                    f"A parameter of shape {tuple(param.shape)} has a gradient of shape {tuple(grad.shape)}."
                )
        if present := [index for index, param in enumerate(params) if param.numel()]:
            like = _widest(params)
            form: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
            loss = torch.as_tensor(loss, **form).reshape(()) if self.needs_loss else torch.zeros((), **form)
            rows = [None] * len(params) if settings is None else spec.flatten_up_to(settings)
            leaves = [
                Leaf(updates[i], params[i], _like(tensors[i], params[i], self._packed_keys), rows[i]) for i in present
            ]
            stepped, model = self._steps(cast(theta, like), leaves, Run(state["count"], _like(model, like), loss))
            for index, (step, own) in zip(present, stepped, strict=True):
                updates[index], tensors[index] = -step, own
        return spec.unflatten(updates), {
            "count": state["count"] + 1,
            "model": model,
            "tensors": spec.unflatten(tensors),
        }


def stacked(tensors: list[Tensor], like: Tensor) -> Tensor:
    """One row for each tensor of a model, whose tensors may differ in dtype and device."""
    return torch.stack([tensor.to(like.device, like.dtype) for tensor in tensors])


def _like(state: State, param: Tensor, but: Collection[str] = ()) -> State:
    """Follow a model that was converted to another dtype."""
    return {
        name: value.to(param.dtype) if value.is_floating_point() and name not in but else value
        for name, value in state.items()
    }


def _widest(params: list[Tensor]) -> Tensor:
    """An empty tensor with the dtype and device for what the parameters share."""
    dtype = torch.float64 if any(param.dtype == torch.float64 for param in params) else torch.float32
    return torch.empty(0, dtype=dtype, device=params[0].device if params else None)
