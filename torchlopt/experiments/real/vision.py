"""Image classifiers, pretrained or not, on a named set or a folder of the user's pictures."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchlopt._checks import check_count
from torchlopt._extras import require
from torchlopt.experiments.real import hub
from torchlopt.tasks import ImageData, ModuleTask, image_convnet
from torchlopt.tasks.images import classifier
from torchlopt.tasks.models.losses import cross_entropy
from torchlopt.tasks.tables import split_rows

# They are decoded once and kept as bytes, on the device, so that no step waits for a file.
_MAX_BYTES = 2**35
_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_FROM_SCRATCH = {"resnet50": "resnet", "vit_base": "vit"}


def image_folder(folder: str, size: int = 224) -> ImageData:
    """A folder of pictures for each class. Each is cropped to its central square, and a fixed fifth validates."""
    check_count("size", size)
    require("PIL")
    home = Path(folder).expanduser()
    pictures = [sorted(filter(_is_picture, each.rglob("*"))) for each in sorted(home.iterdir()) if _is_class(each)]
    if len(pictures := list(filter(None, pictures))) < 2:
        raise ValueError(
            f"{home} must hold a folder of pictures ({', '.join(_SUFFIXES)}) for each of 2 or more classes."
        )
    labelled = [(path, label) for label, paths in enumerate(pictures) for path in paths]
    if len(labelled) * 3 * size**2 > _MAX_BYTES:
        raise ValueError(f"{len(labelled):,} pictures of {size} pixels take over {_MAX_BYTES:,} bytes. Lower size.")
    order, cut = split_rows(len(labelled))
    paths, labels = zip(*(labelled[row] for row in order.tolist()), strict=True)
    images = np.empty((len(paths), size, size, 3), np.uint8)
    with ThreadPoolExecutor() as pool:
        for row, pixels in enumerate(pool.map(functools.partial(_decoded, size=size), paths)):
            images[row] = pixels
    x, y = torch.from_numpy(images).permute(0, 3, 1, 2), torch.tensor(labels)
    return ImageData(home.name, len(pictures), (x[:cut], y[:cut]), (x[cut:], y[cut:]), (x[cut:], y[cut:]))


def _is_class(path: Path) -> bool:
    return path.is_dir() and not path.name.startswith((".", "__"))


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.name.startswith(".")


def _decoded(path: Path, size: int) -> np.ndarray:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as picture:
            if picture.mode.startswith(("I", "F")):
                raise ValueError("it has more than 8 bits a channel")
            return np.asarray(ImageOps.fit(ImageOps.exif_transpose(picture).convert("RGB"), (size, size)))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the picture {path} ({error}). Convert it or remove it.") from None


class PictureClassifier(nn.Module):
    """Takes grey or colour pictures of any size, as bytes or in [0, 1]."""

    def __init__(self, model: str, classes: int, size: int, stages: int | None = None) -> None:
        super().__init__()
        self.size = size
        if model in _FROM_SCRATCH:
            transformers = hub.library()
            config = transformers.AutoConfig.for_model(_FROM_SCRATCH[model], num_labels=classes, image_size=size)
            self.model = transformers.AutoModelForImageClassification.from_config(config)
        else:
            options: dict[str, Any] = {"num_labels": classes, "ignore_mismatched_sizes": True}
            if stages is not None:
                if (config := hub.load("AutoConfig", model)).model_type != "resnet":
                    raise ValueError(f"Only a ResNet has stages to leave out, and {model} is none. Set stages=null.")
                check_count("stages", stages, maximum=len(config.depths))
                options |= {"depths": config.depths[:stages], "hidden_sizes": config.hidden_sizes[:stages]}
            self.model = hub.load("AutoModelForImageClassification", model, **options)

    def forward(self, images: Tensor) -> Tensor:
        images = images if images.is_floating_point() else images / 255
        if images.shape[2:] != (self.size, self.size):
            images = F.interpolate(images, self.size, mode="bilinear")
        # About ImageNet's mean and deviation.
        return self.model(((images - 0.45) / 0.225).expand(-1, 3, -1, -1)).logits


def image_model(
    data: ImageData, model: str = "resnet50", size: int = 224, batch_size: int = 128, stages: int | None = None
) -> ModuleTask:
    """`model` is "resnet50" or "vit_base" from random weights, or a pretrained one's name. That gets a new head.

    With `stages`, a pretrained ResNet keeps only its first ones.
    """
    check_count("size", size)
    make = functools.partial(PictureClassifier, model, data.classes, size, stages)
    return ModuleTask(make, cross_entropy, data.train, batch_size, valid_data=data.valid, name=f"{data.name}_images")


class _FlipAndShift(nn.Module):
    """In training, mirrors half of the pictures, and moves each by up to a pixel."""

    def forward(self, images: Tensor) -> Tensor:
        if self.training:
            numbers = torch.arange(len(images), device=images.device)
            shifts = F.pad(images, (1, 1, 1, 1)).unfold(2, images.shape[2], 1).unfold(3, images.shape[3], 1)
            images = shifts[numbers, :, torch.randint_like(numbers, 3), torch.randint_like(numbers, 3)]
            images = torch.where(torch.randint_like(numbers, 2).bool()[:, None, None, None], images.flip(3), images)
        # Pooling is several times quicker with the channels last.
        return images.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)


def augmented_convnet(data: ImageData, channels: Sequence[int] = (16, 32, 64), batch_size: int = 64) -> ModuleTask:
    """`image_convnet` behind random flips and shifts."""
    make = functools.partial(_augmented, image_convnet(data, channels)._source)
    return classifier(make, data, batch_size, "augmented_convnet")


def _augmented(make: Any) -> nn.Module:
    return nn.Sequential(_FlipAndShift(), *make())
