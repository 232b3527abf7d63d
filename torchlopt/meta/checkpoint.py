"""Checkpoints of a whole meta-training run: one safetensors file, with each leaf of the state under its path."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlopt._files import FileFormat, existing_file, json_entry, open_tensor_file, shapes_in, write_tensor_file
from torchlopt._stored import meta_training as stored
from torchlopt._stored.learned import with_later_weights
from torchlopt._tree import Tree, tree_flatten_named
from torchlopt.meta.records import GradientLearnerState, SingleMachineState

CHECKPOINT = FileFormat("torchlopt-checkpoint", version=2, max_bytes=2**36, max_header_bytes=2**26)
_AVERAGE = "averaged_theta/"
_CURE = "Point to the checkpoint.safetensors of an earlier run."


class OptCheckpoint(NamedTuple):
    """A run, at the end of an outer step.

    Attributes:
        state: The learner's and every estimator's state.
        config: As JSON, whatever must not change when the run resumes, the seed included.
        elapsed_time: Seconds trained so far.
        total_inner_steps: Inner steps so far, over all particles.
        best_score: The lowest evaluation so far, if there has been one.
    """

    state: SingleMachineState
    config: Mapping[str, Any] = {}
    elapsed_time: float = 0.0
    total_inner_steps: int = 0
    best_score: float | None = None


def save_checkpoint(path: str | os.PathLike[str], checkpoint: OptCheckpoint) -> None:
    """Write `checkpoint`. A kill or a full disk leaves the earlier file whole."""
    save_with_average(path, checkpoint, {})


def save_with_average(path: str | os.PathLike[str], checkpoint: OptCheckpoint, average: Mapping[str, Tensor]) -> None:
    """The same, with a running mean of theta, which must be of the same step."""
    names, leaves, _ = tree_flatten_named(checkpoint.state)
    tensors = {
        name: torch.as_tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None)
        for name, leaf in zip(names, leaves, strict=True)
        if leaf is not None
    }
    tensors |= {_AVERAGE + name: value for name, value in average.items()}
    progress = {name: getattr(checkpoint, name) for name in OptCheckpoint._fields[2:]}
    write_tensor_file(
        path, CHECKPOINT, tensors, {"config": json.dumps(checkpoint.config), "progress": json.dumps(progress)}
    )


def load_checkpoint(
    path: str | os.PathLike[str], like: SingleMachineState, config: Mapping[str, Any] | None = None
) -> OptCheckpoint:
    """Read a checkpoint.

    Args:
        path: What `save_checkpoint` wrote.
        like: A state of the same run, as `learner.init` gives. It supplies the structure and the devices.
        config: If given, any difference from the saved config is an error that names it.
    """
    with open_tensor_file(existing_file(path, _CURE), CHECKPOINT) as file:
        saved_config, progress = (json_entry(file.metadata(), key) for key in ("config", "progress"))
        if config is not None and (changes := list(differences(saved_config, json.loads(json.dumps(config))))):
            raise ValueError(
                f"Its run had another config: {'; '.join(changes)}. Restore that, or start in a new folder."
            )
        fields = {name: progress[name] for name in OptCheckpoint._fields[2:] if name in progress}
        return OptCheckpoint(_filled(file, like, "", within="gradient_"), saved_config, **fields)


def load_learner_state(path: str | os.PathLike[str], like: GradientLearnerState) -> GradientLearnerState:
    """Read only theta, the outer optimizer's state and the iteration."""
    with open_tensor_file(existing_file(path, _CURE), CHECKPOINT) as file:
        return _filled(file, like, "gradient_learner_state/")


def load_average(path: str | os.PathLike[str], theta: Tree) -> Tree:
    """The running mean of theta, or `theta` itself if the run kept none."""
    with open_tensor_file(existing_file(path, _CURE), CHECKPOINT) as file:
        return _filled(file, theta, _AVERAGE) if any(name.startswith(_AVERAGE) for name in shapes_in(file)) else theta


def _filled(file: Any, like: Tree, prefix: str, within: str | None = None) -> Tree:
    names, leaves, spec = tree_flatten_named(like)
    wanted = {prefix + name: leaf for name, leaf in zip(names, leaves, strict=True)}
    saved = {name: shape for name, shape in shapes_in(file).items() if name.startswith(within or prefix)}
    saved = stored.entries_in_use(file.metadata()["format_version"], saved, wanted)
    upgraded = with_later_weights({name: torch.empty(shape, device="meta") for name, shape in saved.items()})
    saved = {name: tuple(value.shape) for name, value in upgraded.items()}
    expected = {name: tuple(torch.as_tensor(leaf).shape) for name, leaf in wanted.items() if leaf is not None}
    if change := next(differences(saved, expected), None):
        raise ValueError(f"It belongs to another rule, task, estimator or outer optimizer: the shape of {change}.")
    tensors = with_later_weights({name: file.get_tensor(name) for name in expected})

    def read(name: str, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return tensors[name].to(leaf.device, copy=True)
        return None if leaf is None else tensors[name].item()

    return spec.unflatten([read(name, leaf) for name, leaf in wanted.items()])


def differences(saved: Mapping[str, Any], current: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Each key whose value has changed, in words."""
    for key in {**saved, **current}:
        was, now = saved.get(key, "absent"), current.get(key, "absent")
        if isinstance(was, dict) and isinstance(now, dict):
            yield from differences(was, now, f"{prefix}{key}.")
        elif was != now:
            yield f"{prefix}{key} was {was} and is now {now}"
