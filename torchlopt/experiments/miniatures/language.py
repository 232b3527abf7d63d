"""Tasks on the subwords of Python's library: pretraining, fine-tuning in three ways, and word vectors."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchlopt._checks import check_count
from torchlopt._random import stream
from torchlopt.experiments.real import hub
from torchlopt.experiments.real.corpora import python_docstrings, python_source
from torchlopt.experiments.real.from_scratch import lookup_task
from torchlopt.experiments.real.pretrained import decoder
from torchlopt.experiments.real.tokens import first_of, learn_subwords, rows_of, shuffled
from torchlopt.tasks import ModuleTask, pretrained
from torchlopt.tasks.adapters import _Adapted
from torchlopt.tasks.models.networks import CharTransformer
from torchlopt.tasks.module_task import classification_task
from torchlopt.tasks.tables import split_rows

_CHARACTERS, _CONTEXT = 2**22, 16
# Of the model that is fine-tuned.
_BASE: dict[str, Any] = {"width": 64, "layers": 2, "vocabulary": 512, "batch_size": 32}


def language_model(
    width: int,
    layers: int = 1,
    vocabulary: int = 512,
    batch_size: int = 16,
    tied: bool = False,
    rows: int | None = None,
) -> ModuleTask:
    """A transformer that starts as GPT-2 does, with small normal weights. With `tied`, its head is its table.

    Here and below, at most `rows` are trained on.
    """
    check_count("width", width)
    check_count("layers", layers)
    make = functools.partial(_transformer, vocabulary, width, layers, tied)
    return _next_token(make, _source_rows(vocabulary), vocabulary, batch_size, f"subwords_{width}x{layers}", rows)


def fine_tuned(how: str, batch_size: int = 8, pretraining_steps: int = 3000, rows: int | None = None) -> ModuleTask:
    """A model of code learns docstrings: as "text", through "adapters", or their "labels" with a new head."""
    if how not in ("text", "adapters", "labels"):
        raise ValueError(f"how must be text, adapters or labels, got {how!r}.")
    base, vocabulary, corpus = _base(pretraining_steps), _BASE["vocabulary"], python_docstrings()
    if how == "labels":
        tokens, labels = _long_enough(_subwords(vocabulary)(corpus.texts), corpus.labels)
        return _labelling(functools.partial(_with_head, base), tokens, labels, batch_size, "tuned_labels", rows)
    tokens = rows_of(shuffled(corpus.texts), _subwords(vocabulary), _CONTEXT + 1)
    make = functools.partial(_with_adapters if how == "adapters" else copy.deepcopy, base)
    return _next_token(make, tokens, vocabulary, batch_size, f"tuned_{how}", rows)


def encoder_top(model: str, batch_size: int = 8) -> ModuleTask:
    """The last layer of a pretrained BERT, with a new head, labels docstrings. What it is fed is computed once."""
    corpus, encoder = python_docstrings(), hub.load("AutoModel", model, hidden_dropout_prob=0.0).eval()
    tokens, labels = _long_enough(hub.load("AutoTokenizer", model)(corpus.texts).input_ids, corpus.labels)
    with torch.no_grad():
        states = torch.cat([encoder(some, output_hidden_states=True).hidden_states[-2] for some in tokens.split(256)])
    make = functools.partial(_Pooled, encoder.encoder.layer[-1], states.shape[-1])
    return _labelling(make, states, labels, batch_size, "encoder_top")


def whole_decoder(model: str, rows: int = 128, batch_size: int = 4) -> ModuleTask:
    """All of a small pretrained decoder learns a few docstrings. It is loaded once, and not for each episode."""
    task = decoder(python_docstrings(), model, _CONTEXT, batch_size, documents=rows, rows=rows, trim_vocabulary=True)
    return task._starting_from(task.make_module(stream("decoder")), "whole_decoder")


def word_vectors(width: int = 16, vocabulary: int = 2048, rows: int = 2**17, batch_size: int = 128) -> ModuleTask:
    """Skip-gram, as in the real tier. With few `rows` it overfits."""
    check_count("rows", rows, minimum=10)
    tokens = _source_rows(vocabulary)[:, :15].reshape(-1, 3)
    tokens = tokens[torch.randperm(len(tokens), generator=stream("rows"))[:rows]]
    return lookup_task({"subject": tokens[:, 0]}, tokens[:, 2], (vocabulary, width, 0), batch_size, f"words_{rows}")


@functools.cache
def _source() -> list[str]:
    return first_of(shuffled(python_source().texts), _CHARACTERS)


@functools.cache
def _subwords(vocabulary: int) -> Callable[[list[str]], list[list[int]]]:
    return learn_subwords(_source(), vocabulary)


@functools.cache
def _source_rows(vocabulary: int) -> Tensor:
    return rows_of(_source(), _subwords(vocabulary), _CONTEXT + 1)


@functools.cache
def _base(steps: int) -> nn.Module:
    return pretrained(language_model(**_BASE), steps, 0.005).make_module(stream("base"))


def _transformer(vocabulary: int, width: int, layers: int, tied: bool) -> nn.Module:
    model = CharTransformer(vocabulary, _CONTEXT, width, layers, max(1, width // 32))
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=0.02)
        if isinstance(module, nn.Linear):
            nn.init.zeros_(module.bias)
    if tied:
        model.head.weight = model.tokens.weight
    return model


def _with_adapters(base: Any) -> nn.Module:
    model = copy.deepcopy(base).requires_grad_(False)
    for block in model.blocks:
        block.query_key_value, block.projection = _Adapted(block.query_key_value, 4), _Adapted(block.projection, 4)
    return model


def _with_head(base: Any, classes: int) -> nn.Module:
    body = copy.copy(base)
    body._modules = base._modules | {"head": nn.Identity()}
    return _Pooled(body, base.head.in_features, classes)


class _Pooled(nn.Module):
    """A copy of `body`, and a new head on the mean of its outputs."""

    def __init__(self, body: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.body, self.head = copy.deepcopy(body), nn.Linear(width, classes)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.body(inputs).mean(1))


def _long_enough(texts: list[list[int]], labels: Any) -> tuple[Tensor, Tensor]:
    """The beginnings of those that need no padding, and their labels."""
    kept = [place for place, tokens in enumerate(texts) if len(tokens) >= _CONTEXT]
    return torch.tensor([texts[place][:_CONTEXT] for place in kept]), torch.tensor(labels)[kept]


def _next_token(make: Callable[[], nn.Module], tokens: Tensor, vocabulary: int, *rest: Any) -> ModuleTask:
    return _task(make, tokens[:, :-1], tokens[:, 1:], vocabulary, *rest)


def _labelling(make: Callable[[int], nn.Module], x: Tensor, y: Tensor, *rest: Any) -> ModuleTask:
    classes = int(y.max()) + 1
    return _task(functools.partial(make, classes), x, y, classes, *rest)


def _task(
    make: Callable[[], nn.Module],
    x: Tensor,
    y: Tensor,
    classes: int,
    batch_size: int,
    name: str,
    rows: int | None = None,
) -> ModuleTask:
    if rows is not None:
        check_count("rows", rows)
    order, cut = split_rows(len(x))
    train, valid = ((x[part], y[part]) for part in (order[:cut][:rows], order[cut:]))
    return classification_task(make, classes, batch_size, name, train, valid)
