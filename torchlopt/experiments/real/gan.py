"""A generative adversarial network, with the non-saturating loss (Goodfellow et al. 2014)."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchlopt._checks import check_count, check_sizes
from torchlopt.experiments.real.scored import ScoredTask, sliced_wasserstein
from torchlopt.tasks import ImageData
from torchlopt.tasks.models.losses import mean_of_terms
from torchlopt.tasks.models.networks import mlp

_SAMPLES = 2048


class Players(nn.Module):
    """Gives the sum of both players' losses. Each one's gradient is that of its own, so one optimizer steps both."""

    def __init__(self, pixels: int, hidden_sizes: Sequence[int], latent: int) -> None:
        super().__init__()
        activation = functools.partial(nn.LeakyReLU, 0.2)
        self.discriminator = mlp([pixels, *hidden_sizes, 1], activation)
        self.generator, self.latent = mlp([latent, *hidden_sizes, pixels], activation), latent

    def forward(self, images: Tensor) -> Tensor:
        fakes = self.sample(len(images))
        on_real, on_fake = self.discriminator(torch.cat([images, fakes.detach()])).chunk(2)
        frozen = {name: param.detach() for name, param in self.discriminator.named_parameters()}
        fooled = torch.func.functional_call(self.discriminator, frozen, fakes)
        return F.softplus(-on_real) + F.softplus(on_fake) + F.softplus(-fooled)

    def sample(self, count: int) -> Tensor:
        """Rows of pixels in [-1, 1]."""
        return self.generator(torch.randn(count, self.latent, device=next(self.parameters()).device)).tanh()


def image_gan(
    data: ImageData, hidden_sizes: Sequence[int] = (128, 128), latent: int = 32, batch_size: int = 64
) -> ScoredTask:
    """The validation loss is the sliced Wasserstein distance between samples and validation images."""
    check_sizes("hidden_sizes", hidden_sizes)
    check_count("latent", latent)
    train, valid = (2 * images.flatten(1) - 1 for images in (data.train[0], data.valid[0][:_SAMPLES]))

    def score(model: Players) -> dict[str, Tensor]:
        return dict.fromkeys(("valid_loss", "sample_distance"), sliced_wasserstein(model.sample(len(valid)), valid))

    make = functools.partial(Players, train.shape[1], hidden_sizes, latent)
    return ScoredTask(make, mean_of_terms, {"images": train}, batch_size, score, name=f"{data.name}_gan")
