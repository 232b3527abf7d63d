"""The shipped tasks' losses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """`F.cross_entropy` for plain labels, in operations that `vmap` batches without a decomposition."""
    if logits.shape[:-1] != labels.shape:
        raise ValueError(
            f"The model's output has shape {tuple(logits.shape)} and the labels {tuple(labels.shape)}. "
            "Give one logit for each class on the last axis."
        )
    return -logits.log_softmax(-1).gather(-1, labels.unsqueeze(-1)).mean()


def reconstruction_loss(logits: Tensor, pixels: Tensor) -> Tensor:
    """Sigmoid cross-entropy, summed over the pixels and averaged over the images."""
    return F.binary_cross_entropy_with_logits(logits, pixels, reduction="sum") / len(logits)


def contrastive_loss(logits: Tensor, _: None) -> Tensor:
    """CLIP's: each title picks its text out of the batch, and each text its title."""
    own = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2


def mean_of_terms(terms: Tensor, _: None) -> Tensor:
    """For a model that gives the terms of its own loss, which is no likelihood."""
    return terms.mean()


# For optimizers that must be told the loss: its name and its reduction.
DECLARATIONS: dict[Any, dict[str, Any]] = {
    cross_entropy: {"loss": "cross_entropy"},
    F.cross_entropy: {"loss": "cross_entropy"},
    reconstruction_loss: {"loss": "binary_cross_entropy", "reduction": "batchmean"},
    F.binary_cross_entropy_with_logits: {"loss": "binary_cross_entropy"},
    contrastive_loss: {"loss": "contrastive"},
    mean_of_terms: {"loss": "empirical", "estimation_mode": "fisher_empirical"},
    F.mse_loss: {"loss": "mse"},
}
