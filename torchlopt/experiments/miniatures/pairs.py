"""Tasks that score pairs: of a user and an item, and of two halves of an image."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchlopt._checks import check_count
from torchlopt._random import stream
from torchlopt.experiments.real.tokens import task_of
from torchlopt.tasks import ImageData, ModuleTask
from torchlopt.tasks.models.losses import contrastive_loss
from torchlopt.tasks.models.networks import mlp

_RANK, _NOISE = 4, 0.5


def ratings(
    users: int = 1000, items: int = 200, width: int = 8, rows: int = 2**16, std: float = 1.0, batch_size: int = 128
) -> ModuleTask:
    """Matrix factorisation, from tables with entries of size `std`. The ratings are made up: of low rank, plus noise.

    The k-th item is rated about 1/k times as often as the first.
    """
    for name, value in {"users": users, "items": items, "width": width, "rows": rows}.items():
        check_count(name, value)
    key = stream("ratings")
    tastes, traits = (torch.randn(count, _RANK, generator=key) for count in (users, items))
    user = torch.randint(users, (rows,), generator=key)
    item = torch.multinomial(1 / torch.arange(1.0, items + 1), rows, replacement=True, generator=key)
    values = (tastes[user] * traits[item]).sum(1) / math.sqrt(_RANK) + _NOISE * torch.randn(rows, generator=key)
    make = functools.partial(_Factorisation, users, items, width, std)
    return task_of(make, F.mse_loss, {"user": user, "item": item, "labels": values}, batch_size, f"ratings_{std}")


def image_halves(data: ImageData, width: int = 48, batch_size: int = 64) -> ModuleTask:
    """Two MLPs learn to match the upper half of each image with its lower half, under CLIP's loss."""
    check_count("width", width)
    upper, lower = data.train[0].flatten(1).chunk(2, 1)
    make = functools.partial(_TwoViews, upper.shape[1], lower.shape[1], width)
    return task_of(make, contrastive_loss, {"upper": upper, "lower": lower}, batch_size, f"{data.name}_halves")


class _Factorisation(nn.Module):
    def __init__(self, users: int, items: int, width: int, std: float) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(users, width), nn.Embedding(items, width)
        for table in self.parameters():
            nn.init.normal_(table, std=std)

    def forward(self, user: Tensor, item: Tensor) -> Tensor:
        return (self.users(user) * self.items(item)).sum(-1)


class _TwoViews(nn.Module):
    def __init__(self, upper: int, lower: int, width: int) -> None:
        super().__init__()
        self.upper, self.lower = (mlp([inputs, width, width // 2 + 1], nn.GELU) for inputs in (upper, lower))

    def forward(self, upper: Tensor, lower: Tensor) -> Tensor:
        return 10 * F.normalize(self.upper(upper), dim=-1) @ F.normalize(self.lower(lower), dim=-1).T
