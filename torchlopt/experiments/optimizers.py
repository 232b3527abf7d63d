"""Building a config's optimizer for a task, and its schedule."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import hydra
import torch
from omegaconf import DictConfig
from torch import nn

from torchlopt._distributed import is_sharded
from torchlopt._extras import missing_package, needs_extra
from torchlopt.experiments.launch import without
from torchlopt.learned.helm.optimizer import Helm
from torchlopt.tasks import ModuleTask
from torchlopt.tasks.models.losses import DECLARATIONS

_WARMUP_SHARE = 0.05
# What multiplies the rate after the warm-up, by the share of those steps that has passed.
_DECAYS: dict[str, Callable[[float], float]] = {
    "constant_with_warmup": lambda _: 1.0,
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
    "cosine_to_tenth": lambda passed: 0.55 + 0.45 * math.cos(math.pi * passed),
}
SCHEDULES = ("constant", *_DECAYS)


def build_optimizer(config: DictConfig, task: ModuleTask, module: nn.Module) -> torch.optim.Optimizer:
    """`Helm`, and what has `model` as its first argument, gets the module. What has `loss` is told the task's."""
    settings = without(config, "schedule", "tune", "decay_vectors")
    if package := missing_package(settings["_target_"]):
        raise ImportError(needs_extra(settings["_target_"], package))
    if any(map(is_sharded, module.parameters())):
        if settings["_target_"].startswith(("pytorch_optimizer.", "prodigyopt.")):
            raise ValueError(f"{settings['_target_']} is not written for FSDP2's tensors. Use parallel=ddp.")
        if settings["_target_"] == "torch.optim.SGD":
            # Its fused kernel takes no DTensor.
            settings["fused"] = False
    make = hydra.utils.instantiate(settings, _convert_="all", _partial_=True)
    names = list(inspect.signature(make.func).parameters)
    declared: dict[str, Any] = {}
    if "loss" in names and "loss" not in config:
        declared = {"loss": task.loss_fn} if isinstance(task.loss_fn, nn.Module) else DECLARATIONS.get(task.loss_fn, {})
        # A model that gives its own loss is left to the optimizer's default.
        if not declared and task.loss_fn is not None:
            raise ValueError(f"{config._target_} must be told the task's loss. Add +optimizer.loss=mse, or the like.")
    is_helm = isinstance(make.func, type) and issubclass(make.func, Helm)
    if names[:1] == ["model"] or is_helm:
        own = {"decay_vectors": config.decay_vectors} if "decay_vectors" in config else {}
        return make(module, **declared, **own)
    trainable = [param for param in module.parameters() if param.requires_grad]
    return make(trainable if config.get("decay_vectors", True) else _with_vectors_apart(trainable), **declared)


def _with_vectors_apart(params: list[nn.Parameter]) -> list[dict[str, Any]]:
    matrices, vectors = ([param for param in params if (param.ndim > 1) == is_matrix] for is_matrix in (True, False))
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]


def build_schedule(config: DictConfig, steps: int) -> Callable[[int], float] | None:
    """What multiplies the learning rate at each step, if anything."""
    name, warmup = config.get("schedule", "constant"), math.ceil(_WARMUP_SHARE * steps)
    if name not in SCHEDULES:
        raise ValueError(f"optimizer.schedule must be one of {', '.join(SCHEDULES)}, got {name!r}.")
    if name == "constant":
        return None
    return lambda step: (step + 1) / warmup if step < warmup else _DECAYS[name]((step - warmup) / (steps - warmup))
