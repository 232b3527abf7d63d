"""Checkpoints and pickles of meta-training."""

from collections.abc import Collection
from typing import Any

from torch import Generator

from torchlopt._tree import Tree, tree_leaves

# By class: the attributes that an earlier release did not have, and those that have another name now.
_ADDED: dict[str, dict[str, Any]] = {
    "VectorizedLOptTruncatedStep": {"_compile": False, "_step_factors": None, "_replayed": None, "_window": None},
    "BatchedTask": {"_autocast": None, "_acts_traced": False},
    "ParticleRule": {"_length_known_at": 0.0, "_epochs_per_step": 0.0},
    "FullES": {"_is_relative": False},
    "Replayed": {"_name": "a function", "_has_warned": False},
}
_RENAMED = {"BatchedTask": {"_is_coaxed": "_acts_traced"}}


def set_state(instance: Any, state: dict[str, Any]) -> None:
    """The `__setstate__` of the classes above."""
    for kind in type(instance).__mro__:
        renamed = _RENAMED.get(kind.__name__, {})
        state = _ADDED.get(kind.__name__, {}) | {renamed.get(name, name): value for name, value in state.items()}
    vars(instance).update(state)


def entries_in_use(version: str, saved: dict[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    """In a checkpoint of version 1 each particle has a copy of the frozen weights that the task now holds."""
    if version != "1":
        return saved
    return {name: value for name, value in saved.items() if name in wanted or "/model_state/" not in name}


def init_episode_like(task: Any, key: Generator, running: Tree) -> tuple[Tree, Tree]:
    """A task's first parameters and state. The state that is `running` may hold the frozen weights too, as it did."""
    before = key.get_state()
    params, model_state = task._init_episode(key)
    if running is not None and len(tree_leaves(running["model_state"])) > len(tree_leaves(model_state)):
        return task.init_with_state(key.set_state(before))
    return params, model_state
