"""Arranging one tensor, its gradient and its accumulators as the kernels address them."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchlopt._distributed import is_sharded
from torchlopt.learned.kernels.interface import STORAGE, Binding, own_entry
from torchlopt.learned.layout import axes_of_state
from torchlopt.learned.rule import Shape
from torchlopt.learned.rules.features import Accumulators, Features, Kind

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


class Operand(NamedTuple):
    """What the passes know of one parameter. It holds no tensor.

    Attributes:
        state: The addresses of momentum, rms, over_x and over_y; 0 for what is absent.
        storage: The codes of the parameter's and the gradient's dtypes.
        is_aligned: The parameter and the gradient start at multiples of 16 bytes.
        row: Its row of step sizes.
        shared_sums: Of a shard's sums, those that span the shards.
    """

    geometry: Geometry
    state: list[int]
    storage: tuple[int, int]
    is_aligned: bool
    row: int
    shared_sums: slice


def bind_operand(
    binding: Binding, place: int, param: Tensor, grad: Tensor, matrix_axes: tuple[int, int] | None = None
) -> Operand:
    """Check the state of the binding's tensor at `place`, and lay it out as the passes need.

    The rules are blind to the order of axes, so a channels-last or transposed parameter is stepped
    where it lies, and its state is changed to lie the same way.

    With `matrix_axes`, each matrix along those axes is a slice of its own. The passes must then be handed
    contiguous float32 copies that have those axes last.
    """
    whole, state, particle_axes = binding.params[place], binding.states[place], binding.particle_axes
    order, sliced = None, 0
    if matrix_axes is not None:
        sliced = param.ndim - particle_axes - 2
        order = (*(axis for axis in range(sliced + 2) if axis not in matrix_axes), *matrix_axes)
    elif not param.is_contiguous():
        order = memory_order(param)
    shapes = tuple([(name, value.shape) for name, value in state.items()])
    geometry, names = _describe(binding.rule._features, particle_axes, whole.shape, shapes, order, sliced)
    shared_sums, state_axes = slice(0), None
    if is_sharded(whole):
        geometry, shared_sums = _shard_of(geometry, whole.shape, len(param), dict(shapes))
    if order is not None:
        state_axes = [*range(particle_axes), *(particle_axes + axis + 1 for axis in order)]
        state_axes.insert(particle_axes + sliced, particle_axes)
    addresses = [0 if name is None else _arranged(state, name, param.device, state_axes).data_ptr() for name in names]
    storage, is_aligned = (0, 0), True
    if matrix_axes is None:
        storage, is_aligned = (STORAGE[param.dtype], STORAGE[grad.dtype]), not (param.data_ptr() | grad.data_ptr()) % 16
    return Operand(geometry, addresses, storage, is_aligned, binding.step_sizes.rows[place], shared_sums)


def memory_order(param: Tensor) -> Shape | None:
    """The order of axes in which `param` is contiguous, or None if its memory has gaps."""
    order = tuple(sorted(range(param.ndim), key=param.stride, reverse=True))
    return order if param.permute(order).is_contiguous() else None


def _arranged(state: Accumulators, name: str, device: torch.device, axes: list[int] | None) -> Tensor:
    if axes is None:
        return own_entry(state, name, device)
    holder = {name: (permuted := state[name].permute(axes))}
    if own_entry(holder, name, device) is not permuted:
        state[name] = holder[name].permute([axes.index(axis) for axis in range(len(axes))])
    return state[name]


@functools.lru_cache(maxsize=4096)
def _describe(
    features: Features,
    particle_axes: int,
    full_shape: torch.Size,
    state_shapes: tuple[tuple[str, torch.Size], ...],
    order: Shape | None,
    sliced: int,
) -> tuple[Geometry, tuple[str | None, ...]]:
    """The geometry, and the names of (momentum, rms, over_x, over_y) in the state."""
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
        return Geometry(UNFACTORED, 1, 1, 1, 1, size, 1, 1, size), names
    if order is not None:
        shape, axes = tuple(shape[axis] for axis in order), (order.index(axes[0]), order.index(axes[1]))
    geometry = _factored(shape[sliced:], axes[0] - sliced, axes[1] - sliced)._replace(slices=math.prod(shape[:sliced]))
    names = ("momentum", "rms", *(("row", "column") if geometry.factoring == LONGEST_IS_X else ("column", "row")))
    return geometry, names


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
