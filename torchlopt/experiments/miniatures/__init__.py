"""Real work in miniature, cheap enough to meta-train on. It needs the extra 'models', and uses no held-out data."""

from torchlopt.experiments.miniatures.fits import curve, heat_equation
from torchlopt.experiments.miniatures.images import one_batch, resnet_block, two_players
from torchlopt.experiments.miniatures.language import (
    encoder_top,
    fine_tuned,
    language_model,
    whole_decoder,
    word_vectors,
)
from torchlopt.experiments.miniatures.pairs import image_halves, ratings
from torchlopt.tasks.variants import few_images

__all__ = [
    "curve",
    "encoder_top",
    "few_images",
    "fine_tuned",
    "heat_equation",
    "image_halves",
    "language_model",
    "one_batch",
    "ratings",
    "resnet_block",
    "two_players",
    "whole_decoder",
    "word_vectors",
]
