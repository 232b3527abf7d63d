"""`Task`, one problem to be trained, and `TaskFamily`, a distribution over such problems."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Generator, Tensor, nn

from torchlopt._tree import Tree
from torchlopt.tasks.data.batches import Datasets


class _Named:
    """Its `name` is its class's, until one is assigned."""

    @property
    def name(self) -> str:
        """The label in metrics."""
        return vars(self).get("name") or type(self).__name__

    @name.setter
    def name(self, value: str) -> None:
        vars(self)["name"] = value


class Task(_Named):
    """Parameters to draw and a loss to lower. Write `init` and `loss`, or their forms with state.

    The losses run under `torch.func.vmap`. Code that cannot is run in a loop, with a warning.
    """

    datasets: Datasets | None = None

    def init(self, key: Generator) -> Tree:
        """Draw the first parameters."""
        raise self._missing("init(self, key)")

    def init_with_state(self, key: Generator) -> tuple[Tree, Tree]:
        """Draw the first parameters, and the state that is not trained, such as BatchNorm's averages."""
        return self.init(key), None

    def loss(self, params: Tree, key: Generator, data: Any) -> Tensor:
        """The loss on one batch, as a scalar."""
        raise self._missing("loss(self, params, key, data)")

    def loss_with_state(self, params: Tree, state: Tree, key: Generator, data: Any) -> tuple[Tensor, Tree]:
        """The loss, and the next state."""
        return self.loss(params, key, data), state

    def loss_with_state_and_aux(
        self, params: Tree, state: Tree, key: Generator, data: Any
    ) -> tuple[Tensor, Tree, dict[str, Tensor]]:
        """The loss, the next state, and other scores that can serve as the meta-loss."""
        return (*self.loss_with_state(params, state, key, data), {})

    def normalizer(self, loss: Tensor) -> Tensor:
        """Turn a loss into the meta-loss. The gradient, and the loss that a rule reads, stay raw."""
        return loss

    def _init_episode(self, key: Generator) -> tuple[Tree, Tree]:
        """`init_with_state`, less any state that all episodes share and the losses can do without."""
        return self.init_with_state(key)

    def _example_module(self) -> nn.Module | None:
        """One whose parameters have the names and the roles of the task's."""
        return None

    def _missing(self, signature: str) -> TypeError:
        return TypeError(f"{type(self).__name__} does not define {signature}. Add that method.")


class TaskFamily(_Named, ABC):
    """Tasks that differ in a sampled configuration, and share all shapes so that they batch."""

    datasets: Datasets | None = None

    @abstractmethod
    def sample(self, key: Generator) -> Tree:
        """Draw a configuration: a small pytree of tensors."""

    @abstractmethod
    def task_fn(self, cfg: Tree) -> Task:
        """The task of one configuration. It is called under `vmap` too."""

    def sample_task(self, key: Generator) -> Task:
        """Draw a task."""
        return self.task_fn(self.sample(key))


class _SingleTaskFamily(TaskFamily):
    def __init__(self, task: Task, name: str) -> None:
        self._task, self.name, self.datasets = task, name, task.datasets

    def sample(self, key: Generator) -> Tree:
        return torch.zeros((), dtype=torch.int64)

    def task_fn(self, cfg: Tree) -> Task:
        return self._task


def single_task_to_family(task: Task, name: str | None = None) -> TaskFamily:
    """The family that holds only `task`."""
    if not isinstance(task, Task):
        raise TypeError(f"task must be a torchlopt.tasks.Task, got {type(task).__name__}. Wrap a module in ModuleTask.")
    return _SingleTaskFamily(task, name or task.name)
