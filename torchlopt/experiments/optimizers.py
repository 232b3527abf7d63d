"""Building a config's optimizer for a task."""

import inspect

import hydra
import torch
from omegaconf import DictConfig
from torch import nn

from torchlopt.tasks import ModuleTask
from torchlopt.tasks.losses import DECLARATIONS


def build_optimizer(config: DictConfig, task: ModuleTask, module: nn.Module) -> torch.optim.Optimizer:
    """A `_target_` whose first argument is `model` gets the module, and one that has `loss` is told the task's."""
    make = hydra.utils.instantiate(config, _convert_="all", _partial_=True)
    names = list(inspect.signature(make.func).parameters)
    declared = {}
    if "loss" in names and "loss" not in config:
        declared = {"loss": task.loss_fn} if isinstance(task.loss_fn, nn.Module) else DECLARATIONS.get(task.loss_fn, {})
        if not declared:
            raise ValueError(f"{config._target_} must be told the task's loss. Add +optimizer.loss=mse, or the like.")
    return make(module if names[:1] == ["model"] else module.parameters(), **declared)
