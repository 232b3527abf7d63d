"""Image classification tasks."""

import functools
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor, nn

from torchlopt._checks import check_count
from torchlopt.tasks.module_task import ModuleTask


class ImageData(NamedTuple):
    """Splits of (images, labels). Images are float32 in [0, 1], of shape (rows, channels, height, width)."""

    name: str
    classes: int
    train: tuple[Tensor, Tensor]
    valid: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]


def image_mlp(data: ImageData, hidden_sizes: Sequence[int] = (32,), batch_size: int = 128) -> ModuleTask:
    """A ReLU network on the flattened images, with cross-entropy. The meta-loss is capped at 1.5 ln(classes)."""
    if not isinstance(hidden_sizes, Sequence):
        raise TypeError(f"hidden_sizes must be a list of widths, such as [32], got {hidden_sizes!r}.")
    for size in hidden_sizes:
        check_count("Each of hidden_sizes", size)
    train, valid, test = ((images.flatten(1), labels) for images, labels in (data.train, data.valid, data.test))
    return ModuleTask(
        functools.partial(_mlp, [train[0].shape[1], *hidden_sizes, data.classes]),
        cross_entropy,
        train,
        batch_size,
        valid_data=valid,
        test_data=test,
        max_loss=1.5 * math.log(data.classes),
        name="_".join([data.name, "mlp", *map(str, hidden_sizes)]),
    )


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """`F.cross_entropy` for plain labels, in operations that `vmap` batches without a decomposition."""
    return -logits.log_softmax(-1).gather(-1, labels.unsqueeze(-1)).mean()


def _mlp(sizes: Sequence[int]) -> nn.Module:
    layers = [layer for inputs, outputs in pairwise(sizes) for layer in (nn.Linear(inputs, outputs), nn.ReLU())]
    return nn.Sequential(*layers[:-1])
