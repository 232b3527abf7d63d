"""Tasks that predict the next character of a text."""

import functools
import math
from collections.abc import Callable

from torch import nn

from torchlopt._checks import check_count
from torchlopt.tasks.models import networks
from torchlopt.tasks.models.losses import cross_entropy
from torchlopt.tasks.module_task import ModuleTask
from torchlopt.tasks.text import TextData, windows


def char_transformer(
    data: TextData, context: int = 64, width: int = 64, layers: int = 2, heads: int = 4, batch_size: int = 32
) -> ModuleTask:
    """A causal transformer. The loss is in nats per character."""
    check_count("width", width)
    check_count("layers", layers)
    make_module = functools.partial(networks.CharTransformer, data.vocabulary, context, width, layers, heads)
    return _next_character(make_module, data, context, batch_size, "transformer")


def char_lstm(data: TextData, context: int = 32, width: int = 64, batch_size: int = 32) -> ModuleTask:
    """A recurrent network. The loss is in nats per character."""
    check_count("width", width)
    make_module = functools.partial(networks.CharLSTM, data.vocabulary, width)
    return _next_character(make_module, data, context, batch_size, "lstm")


def _next_character(
    make_module: Callable[[], nn.Module], data: TextData, context: int, batch_size: int, kind: str
) -> ModuleTask:
    return ModuleTask(
        make_module,
        cross_entropy,
        windows(data.train, context),
        batch_size,
        valid_data=windows(data.valid, context),
        max_loss=1.5 * math.log(data.vocabulary),
        name=f"{data.name}_{kind}",
    )
