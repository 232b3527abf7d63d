"""One model on several ranks, under DDP or FSDP2."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

KINDS = ("ddp", "fsdp2")


def rank_and_size() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def distribute(module: nn.Module, kind: str) -> nn.Module:
    """What a training step calls. FSDP2 gathers each entry of a `ModuleList` by itself, as it needs it."""
    if kind not in KINDS:
        raise ValueError(f"parallel must be one of {KINDS}, got {kind!r}.")
    if (size := rank_and_size()[1]) == 1:
        return module
    if kind == "ddp":
        return DistributedDataParallel(module)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(next(module.parameters()).device.type, (size,))
    for block in _blocks(module):
        fully_shard(block, mesh=mesh)
    fully_shard(module, mesh=mesh)
    return module


def unwrapped(module: nn.Module) -> nn.Module:
    """Without DDP around it."""
    return module.module if isinstance(module, DistributedDataParallel) else module


def syncing(module: nn.Module, is_last: bool) -> AbstractContextManager[Any]:
    """DDP reduces only after the last batch of a step. FSDP2 does after each, so that it holds no whole gradient."""
    return module.no_sync() if isinstance(module, DistributedDataParallel) and not is_last else nullcontext()


def reshard(module: nn.Module) -> None:
    """After a forward pass with no backward one, FSDP2's root still holds whole parameters."""
    getattr(module, "reshard", lambda: None)()


def _blocks(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList):
        return [block for block in module if not isinstance(block, nn.ModuleList | nn.ModuleDict)]
    return [block for child in module.children() for block in _blocks(child)]
