"""The architectures of the shipped tasks."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchlopt._checks import check_count


def mlp(sizes: Sequence[int], activation: Callable[[], nn.Module] = nn.ReLU, dropout: float = 0.0) -> nn.Sequential:
    """Dense layers, with `activation` and any dropout between them."""
    layers: list[nn.Module] = [nn.Linear(sizes[0], sizes[1])]
    for inputs, outputs in pairwise(sizes[1:]):
        layers += [activation(), *([nn.Dropout(dropout)] if dropout else []), nn.Linear(inputs, outputs)]
    return nn.Sequential(*layers)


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


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool) -> None:
        super().__init__()
        check_count("heads", heads)
        if width % heads:
            raise ValueError(f"width={width} must be a multiple of heads={heads}.")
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
        self.blocks = nn.Sequential(*(TransformerBlock(width, heads, causal=True) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions(places))))


class VisionTransformer(nn.Module):
    """A transformer over square patches, whose outputs are averaged."""

    def __init__(self, shape: Sequence[int], patch: int, width: int, layers: int, heads: int, classes: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(shape[0], width, patch, patch)
        self.positions = nn.Embedding((shape[1] // patch) * (shape[2] // patch), width)
        nn.init.normal_(self.positions.weight, std=0.02)
        self.blocks = nn.Sequential(*(TransformerBlock(width, heads, causal=False) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).mT
        places = torch.arange(x.shape[1], device=x.device).expand(x.shape[:2])
        return self.head(self.norm(self.blocks(x + self.positions(places))).mean(1))


class CharLSTM(nn.Module):
    """An embedding, one LSTM layer and a dense head."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.tokens, self.lstm = nn.Embedding(vocabulary, width), nn.LSTM(width, width, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.tokens(tokens))[0])


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def resnet(inputs: int, width: int, blocks: int, classes: int) -> nn.Sequential:
    """A stem of stride 4, residual blocks of two convolutions with GroupNorm before each, and average pooling."""

    def activated() -> list[nn.Module]:
        return [nn.GroupNorm(1, width), nn.ReLU()]

    def convolved() -> list[nn.Module]:
        return [*activated(), nn.Conv2d(width, width, 3, padding=1, bias=False)]

    body = [_Residual(*convolved(), *convolved()) for _ in range(blocks)]
    head = [*activated(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)]
    return nn.Sequential(nn.Conv2d(inputs, width, 4, 4), *body, *head)
