"""The handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI Machine Learning Repository)."""

import torch

from torchlopt.tasks.images import ImageData
from torchlopt.tasks.tables import fixed_shuffle


def load_digits() -> ImageData:
    """1,797 images of 8x8 pixels, in a fixed shuffle: 1,297 to train on, 250 to validate and 250 to test."""
    try:
        from sklearn import datasets
    except ImportError:
        raise ImportError("The digits come with scikit-learn. Install it: pip install scikit-learn") from None
    digits = datasets.load_digits()
    order = fixed_shuffle(len(digits.target)).numpy()
    images = torch.tensor(digits.images[order] / 16, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(digits.target[order], dtype=torch.int64)
    train, valid, test = zip(images.split([1297, 250, 250]), labels.split([1297, 250, 250]), strict=True)
    return ImageData("digits", 10, train, valid, test)
