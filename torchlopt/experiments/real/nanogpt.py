"""The model of nanoGPT's recipe for a CPU (Karpathy): a GPT-2 without biases, on characters."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchlopt._checks import check_count
from torchlopt.tasks import ModuleTask
from torchlopt.tasks.module_task import classification_task
from torchlopt.tasks.text import TextData, windows

_DEVIATION = 0.02


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = (nn.LayerNorm(width, bias=False) for _ in range(2))
        self.query_key_value, self.attention_out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.mlp_in, self.mlp_out = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)

    def forward(self, x: Tensor) -> Tensor:
        packed = self.query_key_value(self.attention_norm(x)).unflatten(2, (3, self.heads, -1))
        query, key, value = (part.transpose(1, 2) for part in packed.unbind(2))
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x))))


class _GPT(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(_Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width, bias=False), nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for name, param in self.named_parameters():
            if param.ndim == 2:
                nn.init.normal_(param, std=_DEVIATION / math.sqrt(2 * layers if "_out" in name else 1))

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions(places))))


def character_gpt(
    data: TextData, context: int = 64, width: int = 128, layers: int = 4, heads: int = 4, batch_size: int = 12
) -> ModuleTask:
    """The loss is in nats per character."""
    for name, count in {"width": width, "layers": layers, "heads": heads}.items():
        check_count(name, count)
    if width % heads:
        raise ValueError(f"width={width} must be a multiple of heads={heads}.")
    make = functools.partial(_GPT, data.vocabulary, context, width, layers, heads)
    train, valid = windows(data.train, context), windows(data.valid, context)
    return classification_task(make, data.vocabulary, batch_size, f"{data.name}_nanogpt", train, valid)
