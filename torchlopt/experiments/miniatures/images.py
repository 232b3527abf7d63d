"""Tasks on images that go wrong in ways of their own: two players, one full batch, and a pretrained ConvNet."""

import copy
import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchlopt._checks import check_count, check_sizes
from torchlopt.experiments.real.gan import Players
from torchlopt.experiments.real.scored import sliced_wasserstein
from torchlopt.experiments.real.vision import PictureClassifier
from torchlopt.tasks import ImageData, ModuleTask
from torchlopt.tasks.images import classifier
from torchlopt.tasks.models.losses import cross_entropy, mean_of_terms
from torchlopt.tasks.models.networks import mlp

_REFERENCES_IN_A_ROW, _VALID_ROWS = 16, 2048


def two_players(data: ImageData, hidden_sizes: Sequence[int] = (32, 32), batch_size: int = 32) -> ModuleTask:
    """A small GAN. Its validation loss is the distance of its samples from the data."""
    check_sizes("hidden_sizes", hidden_sizes)
    train, valid = (2 * images.flatten(1) - 1 for images in (data.train[0], data.valid[0]))
    make = functools.partial(_JudgedPlayers, train.shape[1], hidden_sizes, 8)
    references = {"references": _in_blocks(valid, _REFERENCES_IN_A_ROW)}
    return ModuleTask(make, mean_of_terms, {"images": train}, batch_size, valid_data=references, name="two_players")


def one_batch(data: ImageData, rows: int = 100, width: int = 16, dropout: float = 0.0) -> ModuleTask:
    """A classifier sees all of its few `rows` in each step, and soon knows them by heart."""
    check_count("rows", rows, maximum=len(data.valid[0]))
    train, valid = ((_in_blocks(x.flatten(1), rows), _in_blocks(y, rows)) for x, y in (data.train, data.valid))
    make = functools.partial(mlp, [train[0].shape[2], width, data.classes], dropout=dropout)
    return ModuleTask(make, cross_entropy, (train[0][:1], train[1][:1]), 1, valid_data=valid, name="one_batch")


def resnet_block(data: ImageData, model: str, stage: int = 2, rows: int = 512, batch_size: int = 16) -> ModuleTask:
    """The last block of a pretrained ResNet's `stage`, with a new head. What it is fed is computed once."""
    whole = PictureClassifier(model, data.classes, data.train[0].shape[-1], stage).train()
    block, seen = whole.model.resnet.encoder.stages[-1].layers[-1], list[Tensor]()
    with torch.no_grad(), block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone())):
        whole(torch.cat([data.train[0][:rows], data.valid[0][:_VALID_ROWS]]))
    train, valid = (seen[0][:rows], data.train[1][:rows]), (seen[0][rows:], data.valid[1][:_VALID_ROWS])
    make = functools.partial(_with_head, block, seen[0].shape[1], data.classes)
    return classifier(make, data._replace(train=train, valid=valid, test=valid), batch_size, "resnet_block")


class _JudgedPlayers(Players):
    def forward(self, images: Tensor | None = None, references: Tensor | None = None) -> Tensor:
        if references is None:
            return super().forward(images)  # type: ignore[arg-type]
        references = references.flatten(0, 1)
        return sliced_wasserstein(self.sample(len(references)), references, directions=16)


def _with_head(block: nn.Module, channels: int, classes: int) -> nn.Module:
    return nn.Sequential(copy.deepcopy(block), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


def _in_blocks(values: Tensor, rows: int) -> Tensor:
    return values[: len(values) // rows * rows].unflatten(0, (-1, rows))
