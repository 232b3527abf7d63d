"""Putting transforms together."""

from collections.abc import Iterable, Iterator
from typing import Any

from torchlopt._checks import check_finite
from torchlopt._precision import widen
from torchlopt._tree import Tree, tree_map
from torchlopt.transform.base import Transform, check_transform, in_place_too, picklable
from torchlopt.transform.pieces import Piece


@picklable
def chain(*transforms: Transform) -> Transform:
    """Feed each transform's updates to the next. The state is a tuple of their states."""
    for transform in transforms:
        check_transform("Each argument of chain", transform)

    def init(params: Tree, **extra: Any) -> Tree:
        return tuple(transform.init(params, **extra) for transform in transforms)

    def update(updates: Tree, state: Tree, params: Tree = None, **extra: Any) -> tuple[Tree, Tree]:
        states = []
        for transform, own_state in zip(transforms, state, strict=True):
            updates, next_state = transform.update(updates, own_state, params, **extra)
            states.append(next_state)
        return updates, tuple(states)

    stages = [transform._update_ for transform in transforms if transform._update_ is not None]

    def update_(pieces: Iterable[Piece], state: Tree, params: Tree) -> Iterator[Piece]:
        for stage, own_state in zip(stages, state, strict=True):
            pieces = stage(pieces, own_state, params)
        return iter(pieces)

    name = f"chain({', '.join(transform.name for transform in transforms)})"
    return in_place_too(Transform(init, update, name=name), update_ if len(stages) == len(transforms) else None)


@picklable
def scale(step_size: float) -> Transform:
    """Multiply each update by `step_size`. To descend a gradient, pass a negative number."""
    check_finite("step_size", step_size)

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        return tree_map(lambda u: step_size * widen(u), updates), state

    def update_(pieces: Iterable[Piece], state: Tree, params: Tree) -> Iterator[Piece]:
        for piece in pieces:
            piece.scale_(step_size)
            yield piece

    return in_place_too(Transform(lambda params: {}, update, name="scale"), update_)
