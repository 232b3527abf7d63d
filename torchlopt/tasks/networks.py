"""The architectures of the shipped tasks."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def mlp(sizes: Sequence[int], activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    """Dense layers, with `activation` between them."""
    layers = [layer for inputs, outputs in pairwise(sizes) for layer in (nn.Linear(inputs, outputs), activation())]
    return nn.Sequential(*layers[:-1])


def autoencoder(sizes: Sequence[int]) -> nn.Sequential:
    """Down through `sizes` and back, with tanh between the layers, a linear code, and logits as the output."""
    return nn.Sequential(mlp(sizes, nn.Tanh), mlp(sizes[::-1], nn.Tanh))


def convnet(shape: Sequence[int], channels: Sequence[int], classes: int) -> nn.Sequential:
    """Stages of a 3x3 convolution, BatchNorm, ReLU and 2x2 max pooling, then one dense layer."""
    inputs, height, width = shape
    layers: list[nn.Module] = []
    for before, after in pairwise([inputs, *channels]):
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
        height, width = height // 2, width // 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels[-1] * height * width, classes))


class _TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query_key_value, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = mlp([width, 4 * width, width], nn.GELU)

    def forward(self, x: Tensor) -> Tensor:
        packed = self.query_key_value(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = packed.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        x = x + self.projection(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class CharTransformer(nn.Module):
    """A causal transformer with learned positions, which normalises before each sublayer."""

    def __init__(self, vocabulary: int, context: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(_TransformerBlock(width, heads, causal=True) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions(places))))
