"""Clipping and weight decay."""

import torch
from torch import Tensor

from torchlopt._checks import check_finite, check_positive
from torchlopt._precision import widen
from torchlopt._tree import Tree, tree_leaves, tree_map
from torchlopt.transform.base import Transform, picklable


def squared_norm(tree: Tree) -> Tensor:
    """The sum of the squares of all leaves, in float32 or wider."""
    sums = [widen(leaf).square().sum() for leaf in tree_leaves(tree)]
    return sum((total.to(sums[0].device) for total in sums[1:]), sums[0]) if sums else torch.zeros(())


@picklable
def clip_by_global_norm(max_norm: float) -> Transform:
    """Shrink all updates alike, so that their joint L2 norm is at most `max_norm`."""
    check_positive("max_norm", max_norm)

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        # Clamping under the root keeps the derivative finite at a zero gradient.
        factor = (squared_norm(updates) / max_norm**2).clamp_min(1).rsqrt()
        return tree_map(lambda u: widen(u) * factor.to(u.device), updates), state

    return Transform(lambda params: {}, update, name="clip_by_global_norm")


@picklable
def add_decayed_weights(weight_decay: float) -> Transform:
    """Add `weight_decay * params` to the updates.

    Before a rule, a positive value is L2 regularisation. After one, whose updates are already negated
    and scaled, the decay is decoupled and the value is negative: AdamW is

        chain(adam(lr), add_decayed_weights(-lr * weight_decay))
    """
    check_finite("weight_decay", weight_decay)

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        if params is None:
            raise ValueError("add_decayed_weights reads the parameters. Call update(grads, state, params).")
        return tree_map(lambda u, p: widen(u) + weight_decay * widen(p), updates, params), state

    return Transform(lambda params: {}, update, name="add_decayed_weights")
