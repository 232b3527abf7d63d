"""Arranging one tensor, its gradient and its accumulators as the kernels address them."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchlopt._distributed import is_sharded, local
from torchlopt._precision import check_supported
from torchlopt.learned.layout import axes_of_state
from torchlopt.learned.rule import Shape
from torchlopt.learned.rules.features import Accumulators, Features, Kind

STORAGE = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
UNFACTORED, LONGEST_IS_X, LONGEST_IS_Y = range(3)


class Geometry(NamedTuple):
    """A tensor seen as (slices, outer, x, middle, y, inner), in the order of `TensorArguments` in call.h."""

    factoring: int
    slices: int
    outer: int
    x: int
    middle: int
    y: int
    inner: int
    whole_x: int
    whole_y: int

    @property
    def sum_count(self) -> int:
        """For one slice, the number of sums over x and over y together."""
        return 0 if self.factoring == UNFACTORED else self.outer * self.middle * self.inner * (self.x + self.y)


def readable_gradient(grad: Tensor, param: Tensor) -> Tensor:
    """`grad` in a dtype that the kernels read. They trust addresses, so its shape and device are checked here."""
    if grad.shape != param.shape or grad.device != param.device:
        raise ValueError(
            f"A gradient of shape {tuple(grad.shape)} on {grad.device} does not fit its parameter "
            f"of shape {tuple(param.shape)} on {param.device}."
        )
    if grad.dtype in STORAGE and grad.layout == torch.strided:
        return grad
    check_supported(grad)
    return grad.float()


class Operand:
    """Contiguous views of everything that a step on one parameter touches, with all shapes checked.

    The rules are blind to the order of axes, so a channels-last or transposed parameter is stepped
    where it lies, and `state` is changed to lie the same way. Only one with gaps is copied.

    With `matrix_axes`, each matrix along those axes is a slice of its own, and the update is written
    to `output`, which has those axes last.

    Of a DTensor that is split by rows, it takes this rank's. `shared_sums` are then those that span the shards.
    """

    __slots__ = (
        "_copied_from",
        "_sharded",
        "geometry",
        "grad",
        "lr",
        "output",
        "param",
        "particles",
        "shared_sums",
        "state",
        "weight_decay",
    )

    def __init__(
        self,
        features: Features,
        particle_axes: int,
        param: Tensor,
        grad: Tensor,
        state: Accumulators,
        lr: float,
        weight_decay: float,
        matrix_axes: tuple[int, int] | None = None,
    ) -> None:
        order, sliced = None, 0
        if matrix_axes is not None:
            sliced = param.ndim - particle_axes - 2
            order = (*(axis for axis in range(sliced + 2) if axis not in matrix_axes), *matrix_axes)
        elif not particle_axes and not param.is_contiguous():
            order = _memory_order(param)
        shapes = tuple([(name, value.shape) for name, value in state.items()])
        self.geometry, self.particles, names = _describe(features, particle_axes, param.shape, shapes, order, sliced)
        device, grad = param.device, readable_gradient(grad, param)
        self._sharded, self.shared_sums = None, slice(0)
        if is_sharded(param):
            self._sharded, param, grad = param, local(param), local(grad)
            self.geometry, self.shared_sums = _shard_of(self.geometry, self._sharded.shape, len(param), dict(shapes))
        state_axes = None
        if order is not None:
            leading, axes = range(particle_axes), [particle_axes + axis for axis in order]
            param, grad = param.permute(*leading, *axes), grad.permute(*leading, *axes)
            state_axes = [*leading, *(axis + 1 for axis in axes)]
            state_axes.insert(particle_axes + sliced, particle_axes)
        self.param, self.grad, self.lr, self.weight_decay = param.contiguous(), grad.contiguous(), lr, weight_decay
        self.state = [None if name is None else local(_arranged(state, name, device, state_axes)) for name in names]
        self.output = None if matrix_axes is None else torch.empty_like(self.param, dtype=torch.float32)
        self._copied_from = None if self.param is param or matrix_axes else param

    @property
    def addresses(self) -> list[int]:
        """Of the parameter, gradient, momentum, rms, over_x, over_y and output; 0 for what is absent."""
        return [0 if value is None else value.data_ptr() for value in (self.param, self.grad, *self.state, self.output)]

    @property
    def storage(self) -> tuple[int, int]:
        """The codes of the parameter's and the gradient's dtypes."""
        return STORAGE[self.param.dtype], STORAGE[self.grad.dtype]

    @property
    def written(self) -> list[Tensor]:
        """What the passes write through raw pointers."""
        return [value for value in (self.param, self._sharded, *self.state) if value is not None]

    def write_back(self) -> None:
        """Finish a step on a parameter that had to be copied."""
        if self._copied_from is not None:
            self._copied_from.copy_(self.param)


def _memory_order(param: Tensor) -> Shape | None:
    order = tuple(sorted(range(param.ndim), key=param.stride, reverse=True))
    return order if param.permute(order).is_contiguous() else None


def _arranged(state: Accumulators, name: str, device: torch.device, axes: list[int] | None) -> Tensor:
    value = state[name]
    if value.dtype != torch.float32 or value.device != device:
        value = state[name] = value.to(device, torch.float32)
    if axes is None:
        value = state[name] = value.contiguous()
        return value
    value = value.permute(axes)
    if not value.is_contiguous():
        value = value.contiguous()
        state[name] = value.permute([axes.index(axis) for axis in range(len(axes))])
    return value


@functools.lru_cache(maxsize=4096)
def _describe(
    features: Features,
    particle_axes: int,
    full_shape: torch.Size,
    state_shapes: tuple[tuple[str, torch.Size], ...],
    order: Shape | None,
    sliced: int,
) -> tuple[Geometry, int, tuple[str | None, ...]]:
    """The geometry, the number of particles, and the names of (momentum, rms, over_x, over_y) in the state."""
    leading, shape = tuple(full_shape[:particle_axes]), tuple(full_shape[particle_axes:])
    found = dict(state_shapes)
    axes = None
    if len(shape) > 1 and features.kind is not Kind.MOMENTA:
        axes = axes_of_state(shape, *(found.get(name, ())[particle_axes + 1 :] for name in ("row", "column")))
    for name, expected in features.state_shapes(shape, axes).items():
        if found.get(name) != (*leading, *expected):
            raise ValueError(
                f"The state's {name!r} does not belong to a parameter of shape {tuple(full_shape)}. "
                "Call init with these parameters."
            )
    names: tuple[str | None, ...]
    size = math.prod(shape)
    if axes is None:
        names = ("momentum", None, None, None) if features.kind is Kind.MOMENTA else ("momentum", "rms", "full", None)
        return Geometry(UNFACTORED, 1, 1, 1, 1, size, 1, 1, size), math.prod(leading), names
    if order is not None:
        shape, axes = tuple(shape[axis] for axis in order), (order.index(axes[0]), order.index(axes[1]))
    geometry = _factored(shape[sliced:], axes[0] - sliced, axes[1] - sliced)._replace(slices=math.prod(shape[:sliced]))
    names = ("momentum", "rms", *(("row", "column") if geometry.factoring == LONGEST_IS_X else ("column", "row")))
    return geometry, math.prod(leading), names


def _shard_of(
    whole: Geometry, shape: torch.Size, rows: int, state_shapes: dict[str, torch.Size]
) -> tuple[Geometry, slice]:
    """The geometry of `rows` of the tensor's rows, and where the sums over its first axis lie."""
    if whole.factoring == UNFACTORED:
        return whole._replace(y=whole.y // shape[0] * rows), slice(0)
    if all(state_shapes[name][1] == shape[0] for name in ("row", "column")):
        return whole._replace(outer=whole.outer // shape[0] * rows), slice(0)
    if whole.x == 1:
        return whole._replace(y=rows), slice(rows, rows + 1)
    return whole._replace(x=rows), slice(whole.middle * whole.y * whole.inner)


def _factored(shape: Sequence[int], longest: int, next_longest: int) -> Geometry:
    size = math.prod(shape)
    if shape[next_longest] == 1:
        # A single column has the memory of a single row, which fills the vectors' lanes.
        return Geometry(LONGEST_IS_Y, 1, 1, 1, 1, size, 1, 1, size)
    x, y = sorted((longest, next_longest))
    outer, middle, inner = math.prod(shape[:x]), math.prod(shape[x + 1 : y]), math.prod(shape[y + 1 :])
    factoring = LONGEST_IS_X if longest == x else LONGEST_IS_Y
    return Geometry(factoring, 1, outer, shape[x], middle, shape[y], inner, shape[x], shape[y])
