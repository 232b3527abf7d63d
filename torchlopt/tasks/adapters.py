"""A task that fine-tunes through low-rank adapters, which start at zero."""

import functools

import torch
from torch import Tensor, nn

from torchlopt._checks import check_count
from torchlopt._random import drawing_from, stream
from torchlopt.tasks.images import ImageData, classifier, flattened
from torchlopt.tasks.models import networks
from torchlopt.tasks.models.losses import cross_entropy
from torchlopt.tasks.module_task import ModuleTask

_PRETRAINING_STEPS = 150


class _Adapted(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.down, self.up = nn.Linear(frozen.in_features, rank, False), nn.Linear(rank, frozen.out_features, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(x))


def image_lora(data: ImageData, width: int = 128, rank: int = 4, batch_size: int = 64) -> ModuleTask:
    """A frozen network, which has learned the images transposed, adapts to them as they are (Hu et al. 2021)."""
    check_count("width", width)
    check_count("rank", rank)
    base = _pretrained(data.train[0].mT.flatten(1), data.train[1], [width, width, data.classes])
    return classifier(functools.partial(_with_adapters, base, rank), flattened(data), batch_size, "lora")


@torch.enable_grad()
def _pretrained(images: Tensor, labels: Tensor, sizes: list[int]) -> nn.Sequential:
    with drawing_from(stream("pretraining")):
        model = networks.mlp([images.shape[1], *sizes])
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for rows in torch.randint(len(labels), (_PRETRAINING_STEPS, 64)):
            cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.requires_grad_(False)


def _with_adapters(base: nn.Sequential, rank: int) -> nn.Sequential:
    return nn.Sequential(*(_Adapted(layer, rank) if isinstance(layer, nn.Linear) else layer for layer in base))
