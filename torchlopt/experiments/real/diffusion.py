"""A diffusion model with a cosine schedule, which predicts velocities (Salimans and Ho 2022), and pictures for it."""

import functools
import math
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchlopt._checks import check_count
from torchlopt._extras import require
from torchlopt.experiments.real.scored import ScoredTask, sliced_wasserstein
from torchlopt.tasks import ImageData
from torchlopt.tasks.models.networks import mlp
from torchlopt.tasks.tables import split_rows

_FONTS = ("Sans", "Sans-Bold", "Sans-Oblique", "SansMono", "Serif", "Serif-Bold", "Serif-Italic")
# Latin, Greek and Cyrillic.
_LETTERS = [letter for letter in map(chr, range(0x500)) if letter.isalnum()]
_FREQUENCIES, _SAMPLING_STEPS, _NOISES_FOR_EACH = 8, 25, 4


def glyphs(size: int = 12) -> ImageData:
    """The distinct letters and digits of seven DejaVu fonts, which come with Matplotlib. The label is the font."""
    check_count("size", size, minimum=4)
    folder = Path(require("matplotlib").get_data_path(), "fonts/ttf")
    from PIL import Image, ImageDraw, ImageFont

    found = {}
    for label, name in enumerate(_FONTS):
        font = ImageFont.truetype(folder / f"DejaVu{name}.ttf", size, layout_engine=ImageFont.Layout.BASIC)
        for letter in _LETTERS:
            picture = Image.new("L", (size, size))
            ImageDraw.Draw(picture).text((size / 2, 0.8 * size), letter, 255, font, anchor="ms")
            found[picture.tobytes()] = label
    order, cut = split_rows(len(found))
    x = torch.tensor(np.frombuffer(b"".join(found), np.uint8)).view(-1, 1, size, size)[order] / 255
    y = torch.tensor(list(found.values()))[order]
    return ImageData("glyphs", len(_FONTS), (x[:cut], y[:cut]), (x[cut:], y[cut:]), (x[cut:], y[cut:]))


class _Denoiser(nn.Module):
    """A noisy image is cos(angle) * image + sin(angle) * noise, and its velocity is the derivative by the angle."""

    def __init__(self, pixels: int, width: int, blocks: int) -> None:
        super().__init__()
        self.stem = nn.Linear(pixels + 2 * _FREQUENCIES, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), mlp([width] * 3, nn.SiLU)) for _ in range(blocks)
        )
        self.head = nn.Linear(width, pixels)

    def forward(self, images: Tensor) -> Tensor:
        angle, noise = math.pi / 2 * torch.rand_like(images[:, :1]), torch.randn_like(images)
        found = self.velocity(angle.cos() * images + angle.sin() * noise, angle)
        return F.mse_loss(found, angle.cos() * noise - angle.sin() * images)

    def velocity(self, noisy: Tensor, angle: Tensor) -> Tensor:
        """As the network predicts it."""
        waves = angle * torch.arange(1, _FREQUENCIES + 1, device=angle.device)
        x = self.stem(torch.cat([noisy, waves.sin(), waves.cos()], 1))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)

    def sample(self, noise: Tensor) -> Tensor:
        """By DDIM, which in these terms is a rotation."""
        x = noise
        for now, then in pairwise(np.linspace(math.pi / 2, 0, _SAMPLING_STEPS + 1).tolist()):
            x = math.cos(now - then) * x - math.sin(now - then) * self.velocity(x, torch.full_like(x[:, :1], now))
        return x.clamp(-1, 1)


def diffusion_model(data: ImageData, width: int = 160, blocks: int = 2, batch_size: int = 128) -> ScoredTask:
    """A residual MLP. "sample_distance" is the sliced Wasserstein distance between samples and validation images."""
    check_count("width", width)
    check_count("blocks", blocks)
    train, valid = (2 * images.flatten(1) - 1 for images, _ in (data.train, data.valid))

    def score(model: _Denoiser) -> dict[str, Tensor]:
        images = valid.to(model.head.weight.device)
        distance = sliced_wasserstein(model.sample(torch.randn_like(images)), images)
        return {"valid_loss": model(images.repeat(_NOISES_FOR_EACH, 1)), "sample_distance": distance}

    make = functools.partial(_Denoiser, train.shape[1], width, blocks)
    return ScoredTask(make, None, {"images": train}, batch_size, score, name=f"{data.name}_diffusion")
