"""How Helm sees a tensor, and the shapes of its state."""

import functools
import math
from collections.abc import Sequence

from torch import Tensor

from torchlopt.learned.rule import Shape
from torchlopt.learned.rules.helm.controller import Signals


def matrix_shape(shape: Sequence[int], jax_layout: bool) -> tuple[int, int]:
    """The output channels against all else. What has fewer than two axes longer than 1 is a vector: one row."""
    sides = [side for side in shape if side != 1]
    if len(sides) < 2:
        return 1, math.prod(sides)
    cut = -1 if jax_layout else 1
    return math.prod(sides[:cut]), math.prod(sides[cut:])


def factor_size(side: int, block: int) -> int:
    """A block-diagonal factor is stored as `side` rows, each as wide as a block."""
    return side * min(side, block)


def state_shapes(rows: int, columns: int, block: int) -> dict[str, Shape]:
    """The state of one tensor.

    `history` is the momentum, then the last direction. `factors` is the second moments of the rows and
    the columns, then their inverse roots. A vector has one second moment for each element.
    """
    factors = (1, columns) if rows == 1 else (2, factor_size(rows, block) + factor_size(columns, block))
    return {"history": (2, rows, columns), "factors": factors, "signals": (len(Signals._fields),)}


def checked_matrix_shape(param: Tensor, state: dict[str, Tensor], block: int, leading: int = 0) -> tuple[int, int]:
    """The matrix that `state` was made for. All tensors have `leading` particle axes."""
    return _checked(param.shape, tuple([(name, value.shape) for name, value in state.items()]), block, leading)


@functools.lru_cache(maxsize=4096)
def _checked(param_shape: Shape, shapes: tuple[tuple[str, Shape], ...], block: int, leading: int) -> tuple[int, int]:
    for jax_layout in (False, True):
        matrix = matrix_shape(param_shape[leading:], jax_layout)
        if dict(shapes) == {
            name: (*param_shape[:leading], *shape) for name, shape in state_shapes(*matrix, block).items()
        }:
            return matrix
    raise ValueError(
        f"The state does not belong to a parameter of shape {tuple(param_shape)}. Call init with these parameters."
    )


def checked_horizon(num_steps: Tensor, count: Tensor) -> Tensor:
    """`num_steps`, if there is one for each count."""
    if num_steps.shape != count.shape:
        raise ValueError("The state's count and its num_steps differ in their number of particles.")
    return num_steps
