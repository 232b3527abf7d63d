"""Pytree helpers. The only module that touches torch's private pytree API."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch.utils import _pytree

Tree: TypeAlias = Any
TreeSpec: TypeAlias = _pytree.TreeSpec

tree_flatten = _pytree.tree_flatten
tree_iter = _pytree.tree_iter
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map


def tree_flatten_named(
    tree: Tree, is_leaf: Callable[[Any], bool] | None = None
) -> tuple[list[str], list[Any], TreeSpec]:
    """Flatten `tree`, and name each leaf by the keys, indices and fields on its path, joined by "/"."""
    pairs, spec = _pytree.tree_flatten_with_path(tree, is_leaf=is_leaf)
    names = ["/".join(_label(entry) for entry in path) for path, _ in pairs]
    return names, [leaf for _, leaf in pairs], spec


class FlatDictSpec:
    """The `TreeSpec` of a dict of tensors, several times as fast. On a small model a step is mostly such work."""

    def __init__(self, keys: Iterable[Any]) -> None:
        self._keys = dict.fromkeys(keys)

    def flatten_up_to(self, tree: Tree) -> list[Any]:
        """The values of `tree`, which must have the same keys, in their order."""
        if type(tree) is dict and tree.keys() == self._keys.keys():
            return [tree[key] for key in self._keys]
        return tree_flatten(self._keys)[1].flatten_up_to(tree)

    def unflatten(self, leaves: Iterable[Any]) -> Tree:
        """The dict of these values."""
        return dict(zip(self._keys, leaves, strict=True))


def flatten_quickly(tree: Tree) -> tuple[list[Any], TreeSpec | FlatDictSpec]:
    """`tree_flatten`, for code that runs at every step."""
    if type(tree) is dict and all(isinstance(leaf, torch.Tensor) for leaf in tree.values()):
        return list(tree.values()), FlatDictSpec(tree)
    return tree_flatten(tree)


def gather_forms(tree: Tree, leaves: list[Any]) -> Any:
    """Append the leaves in `tree_flatten`'s order, and give a key for the structure and for how each tensor lies."""
    if isinstance(tree, torch.Tensor):
        leaves.append(tree)
        return tree.shape, tree.stride(), tree.dtype, tree.device
    if type(tree) is dict:
        return tuple(tree), *[gather_forms(child, leaves) for child in tree.values()]
    if type(tree) in (tuple, list) or _pytree.is_namedtuple_instance(tree):
        return type(tree), *[gather_forms(child, leaves) for child in tree]
    own, spec = tree_flatten(tree)
    if spec.is_leaf():
        leaves.append(tree)
        return tree
    return spec, gather_forms(own, leaves)


def tree_stack(trees: Sequence[Tree], dim: int = 0) -> Tree:
    """Join trees of one structure along a new axis."""
    return tree_map(lambda *leaves: torch.stack([torch.as_tensor(leaf) for leaf in leaves], dim), *trees)


def tree_index(tree: Tree, index: Any) -> Tree:
    """Index every leaf; None stays None."""
    return tree_map(lambda leaf: None if leaf is None else leaf[index], tree)


def _label(entry: Any) -> str:
    if isinstance(entry, _pytree.MappingKey):
        return str(entry.key)
    return str(entry.idx) if isinstance(entry, _pytree.SequenceKey) else str(entry.name)
