"""Real work in miniature, cheap enough to meta-train on. It needs the extra 'models', and uses no held-out data."""

from torchlopt.experiments.miniatures.images import few_images
from torchlopt.experiments.miniatures.language import encoder_top, fine_tuned, language_model, word_vectors
from torchlopt.experiments.miniatures.pairs import image_halves, ratings

__all__ = ["encoder_top", "few_images", "fine_tuned", "image_halves", "language_model", "ratings", "word_vectors"]
