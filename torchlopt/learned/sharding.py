"""A rule's plain torch code on sharded parameters (DTensors), and the layout of their state."""

import warnings
from typing import Any

from torch import Tensor

from torchlopt._distributed import is_sharded
from torchlopt._tree import Tree, tree_map
from torchlopt.learned.rule import Rule, rule_name
from torchlopt.learned.tensorwise import TensorwiseRule
from torchlopt.transform.base import Transform


def init(rule: Rule, transform: Transform, params: dict[str, Tensor], **extra: Any) -> Tree:
    """The first state. What has a parameter's shape is sharded as it is, and the rest is the same on every rank."""
    if not any(map(is_sharded, params.values())) or not isinstance(rule, TensorwiseRule):
        return transform.init(_whole(params), **extra)
    tensors, never_split = {}, getattr(rule, "_controller_keys", ())
    # One at a time, since the whole model's state may not fit.
    for key, param in params.items():
        marks = {name: key in extra[name] for name in ("jax_layout", "embedding")}
        state = transform.init(_whole(param), **extra | marks)
        tensors[key] = {
            name: value if name in never_split else _split_with(value, param)
            for name, value in state["tensors"].items()
        }
    return state | {"tensors": tensors}


def update(rule: Rule, transform: Transform, grads: Tree, state: Tree, params: dict[str, Tensor], **extra: Any) -> Tree:
    """`transform.update`, for which every rank gathers whatever is sharded."""
    if not any(map(is_sharded, params.values())):
        return transform.update(grads, state, params, **extra)
    warnings.warn(
        f"{rule_name(rule)} cannot step these shards where they lie, so each step gathers the whole model and its "
        "state on every rank. MLP, AdafacMLP, VeLO and Celo need not, on the fused kernel under fully_shard.",
        stacklevel=2,
    )
    updates, stepped = transform.update(*_whole((grads, state, params)), **extra)
    return tree_map(_placed_like, (updates, stepped), (params, state))


def _whole(tree: Tree) -> Tree:
    return tree_map(lambda leaf: leaf.full_tensor() if is_sharded(leaf) else leaf, tree)


def _placed_like(value: Any, like: Any) -> Any:
    return _distributed(value, like, 0) if is_sharded(like) else value


def _split_with(value: Tensor, param: Any) -> Tensor:
    """Shard `value` if its last axes are the parameter's, some perhaps averaged away, but not a sharded one."""
    leading = value.ndim - param.ndim
    if not is_sharded(param) or leading < 0 or not all(map(_is_plain, param.placements)):
        return value
    axes = [place.dim for place in param.placements if place.is_shard()]
    fits = all(size in (1, full) for size, full in zip(value.shape[leading:], param.shape, strict=True))
    spans = all(value.shape[leading + axis] == param.shape[axis] for axis in axes)
    return _distributed(value, param, leading) if fits and spans else value


def _is_plain(placement: Any) -> bool:
    return type(placement).__name__ in ("Shard", "Replicate")


def _distributed(value: Tensor, like: Any, leading: int) -> Tensor:
    from torch.distributed.tensor import Shard, distribute_tensor

    placements = [Shard(place.dim + leading) if leading and place.is_shard() else place for place in like.placements]
    return distribute_tensor(value.contiguous(), like.device_mesh, placements, src_data_rank=None)
