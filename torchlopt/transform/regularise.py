"""Clipping and weight decay."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from torchlopt._checks import check_finite, check_positive
from torchlopt._precision import widen
from torchlopt._tree import Tree, tree_leaves, tree_map
from torchlopt.transform.base import Transform, in_place_too, picklable
from torchlopt.transform.pieces import Piece, squared_norm_of


def squared_norm(tree: Tree) -> Tensor:
    """The sum of the squares of all leaves, in float32 or wider."""
    sums = [widen(leaf).square().sum() for leaf in tree_leaves(tree)]
    return sum((total.to(sums[0].device) for total in sums[1:]), sums[0]) if sums else torch.zeros(())


@picklable
def clip_by_global_norm(max_norm: float) -> Transform:
    """Shrink all updates alike, so that their joint L2 norm is at most `max_norm`."""
    check_positive("max_norm", max_norm)

    def factor_for(squares: Tensor) -> Tensor:
        # Clamping under the root keeps the derivative finite at a zero gradient.
        return (squares / max_norm**2).clamp_min(1).rsqrt()

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        factor = factor_for(squared_norm(updates))
        return tree_map(lambda u: widen(u) * factor.to(u.device), updates), state

    def update_(pieces: Iterable[Piece], state: Tree, params: Tree) -> Iterator[Piece]:
        factor = factor_for(squared_norm_of(pieces := list(pieces)))
        for piece in pieces:
            piece.scale_(factor)
            yield piece

    return in_place_too(Transform(lambda params: {}, update, name="clip_by_global_norm"), update_)


@picklable
def add_decayed_weights(weight_decay: float) -> Transform:
    """Add `weight_decay * params` to the updates, and nothing for an entry that is not finite.

    Before a rule, a positive value is L2 regularisation. After one, whose updates are already negated
    and scaled, the decay is decoupled and the value is negative: AdamW is

        chain(adam(lr), add_decayed_weights(-lr * weight_decay))
    """
    check_finite("weight_decay", weight_decay)

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        if params is None:
            raise ValueError("add_decayed_weights reads the parameters. Call update(grads, state, params).")
        return tree_map(lambda u, p: widen(u) + weight_decay * _finite_or_zero(p), updates, params), state

    def update_(pieces: Iterable[Piece], state: Tree, params: Tree) -> Iterator[Piece]:
        for piece in pieces:
            layout = piece.layout
            piece.scratch().add_(layout.gather(layout.select(params))[0].nan_to_num_(0, 0, 0), alpha=weight_decay)
            yield piece

    return in_place_too(Transform(lambda params: {}, update, name="add_decayed_weights"), update_)


def _finite_or_zero(param: Tensor) -> Tensor:
    # A mask's -inf would turn into NaN, and then spoil a norm over all updates.
    return widen(param).nan_to_num(0, 0, 0)
