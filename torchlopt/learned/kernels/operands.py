"""Arranging one tensor, its gradient and its accumulators as the kernels address them."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchlopt._precision import check_supported
from torchlopt.learned.features import Accumulators, Features, Kind
from torchlopt.learned.layout import axes_of_state
from torchlopt.learned.rule import Shape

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
    whole_size: int

    @property
    def sums(self) -> tuple[int, int]:
        """For one slice, the lengths of the sums over x and over y."""
        around = 0 if self.factoring == UNFACTORED else self.outer * self.middle * self.inner
        return around * self.y, around * self.x


class Operand:
    """Contiguous views of everything that a step on one parameter touches, with all shapes checked.

    The rules are blind to the order of axes, so a channels-last or transposed parameter is stepped
    where it lies, and `state` is changed to lie the same way. Only one with gaps is copied.
    """

    __slots__ = ("_original", "geometry", "grad", "lr", "param", "particles", "state", "weight_decay")

    def __init__(
        self,
        features: Features,
        particle_axes: int,
        param: Tensor,
        grad: Tensor,
        state: Accumulators,
        lr: float,
        weight_decay: float,
    ) -> None:
        order = None if particle_axes or param.is_contiguous() else _memory_order(param)
        shapes = tuple((name, value.shape) for name, value in state.items())
        self.geometry, self.particles, names = _describe(features, particle_axes, param.shape, shapes, order)
        if grad.shape != param.shape or grad.device != param.device:
            raise ValueError(
                f"A gradient of shape {tuple(grad.shape)} on {grad.device} does not fit its parameter "
                f"of shape {tuple(param.shape)} on {param.device}."
            )
        if grad.dtype not in STORAGE or grad.layout != torch.strided:
            check_supported(grad)
            grad = grad.float()
        self.lr, self.weight_decay = lr, weight_decay
        self._original = param
        self.param = param.contiguous() if order is None else param.permute(order)
        self.grad = (grad if order is None else grad.permute(order)).contiguous()
        self.state = [name and _arranged(state, name, param.device, order) for name in names]

    @property
    def written(self) -> list[Tensor]:
        """What the passes write through raw pointers."""
        return [self.param, *(value for value in self.state if value is not None)]

    def write_back(self) -> None:
        """Finish a step on a parameter that had to be copied."""
        if self.param is not self._original and self.param.data_ptr() != self._original.data_ptr():
            self._original.copy_(self.param)


def _memory_order(param: Tensor) -> Shape | None:
    order = tuple(sorted(range(param.ndim), key=param.stride, reverse=True))
    return order if param.permute(order).is_contiguous() else None


def _arranged(state: Accumulators, name: str, device: torch.device, order: Shape | None) -> Tensor:
    value = state[name]
    if value.dtype != torch.float32 or value.device != device:
        value = state[name] = value.to(device, torch.float32)
    if order is None:
        value = state[name] = value.contiguous()
        return value
    axes = (0, *(axis + 1 for axis in order))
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
        return Geometry(UNFACTORED, 1, 1, 1, 1, size, 1, 1, size, size), math.prod(leading), names
    if order is not None:
        shape, axes = tuple(shape[axis] for axis in order), (order.index(axes[0]), order.index(axes[1]))
    geometry = _factored(shape, *axes)
    names = ("momentum", "rms", *(("row", "column") if geometry.factoring == LONGEST_IS_X else ("column", "row")))
    return geometry, math.prod(leading), names


def _factored(shape: Sequence[int], longest: int, next_longest: int) -> Geometry:
    size = math.prod(shape)
    if shape[next_longest] == 1:
        # A single column has the memory of a single row, which fills the vectors' lanes.
        return Geometry(LONGEST_IS_Y, 1, 1, 1, 1, size, 1, 1, size, size)
    x, y = sorted((longest, next_longest))
    outer, middle, inner = math.prod(shape[:x]), math.prod(shape[x + 1 : y]), math.prod(shape[y + 1 :])
    factoring = LONGEST_IS_X if longest == x else LONGEST_IS_Y
    return Geometry(factoring, 1, outer, shape[x], middle, shape[y], inner, shape[x], shape[y], size)
