"""Language models, lookup tables and a contrastive model, each trained from random weights."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchlopt._checks import check_count
from torchlopt._random import stream
from torchlopt.experiments.real import hub
from torchlopt.experiments.real.corpora import Corpus
from torchlopt.experiments.real.tokens import learn_subwords, padded, rows_of, shuffled, task_of
from torchlopt.tasks import ModuleTask
from torchlopt.tasks.models.losses import contrastive_loss, cross_entropy
from torchlopt.tasks.models.networks import TransformerBlock
from torchlopt.tasks.tables import fixed_shuffle

_HEAD_WIDTH, _EXPERTS, _CANDIDATES = 64, 8, 16
# The most rows of a task on lookup tables, and the most pairs of texts.
_MOST_ROWS, _MOST_PAIRS = 2**20, 2**16


def language_model(
    data: Corpus,
    architecture: str = "llama",
    width: int = 384,
    layers: int = 2,
    vocabulary: int = 4096,
    context: int = 64,
    batch_size: int = 16,
    documents: int | None = None,
) -> ModuleTask:
    """A "llama", a "gpt2", a "gpt_neox" or a "mixtral" with eight experts, on subwords.

    The loss is in nats per token. With `documents`, only so many are read.
    """
    if architecture not in ("llama", "gpt2", "gpt_neox", "mixtral"):
        raise ValueError(f"architecture must be llama, gpt2, gpt_neox or mixtral, got {architecture!r}.")
    check_count("layers", layers)
    check_count("width", width)
    if width > _HEAD_WIDTH and width % _HEAD_WIDTH:
        raise ValueError(f"width must be a multiple of {_HEAD_WIDTH}, or less than that, got {width}.")
    texts = shuffled(data.texts, documents)
    rows = rows_of(texts, learn_subwords(texts, vocabulary), context)
    make = functools.partial(_language_model, architecture, width, layers, vocabulary, context)
    return task_of(make, None, {"input_ids": rows, "labels": rows}, batch_size, f"{data.name}_{architecture}")


def _language_model(architecture: str, width: int, layers: int, vocabulary: int, context: int) -> nn.Module:
    transformers, heads = hub.library(), max(1, width // _HEAD_WIDTH)
    sizes: dict[str, Any] = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    sizes |= {"vocab_size": vocabulary, "max_position_embeddings": context, "use_cache": False}
    if architecture == "gpt2":
        sizes |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}
    elif architecture == "gpt_neox":
        sizes |= {"intermediate_size": 4 * width}
    elif architecture == "llama":
        sizes |= {"intermediate_size": width * 8 // 3}
    else:
        sizes |= {"intermediate_size": 2 * width, "num_local_experts": _EXPERTS, "num_key_value_heads": heads}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(architecture, **sizes))


class _Lookups(nn.Module):
    """Scores candidates by their product with a subject, to which a relation may be added."""

    def __init__(self, rows: int, width: int, relations: int) -> None:
        super().__init__()
        self.subjects, self.candidates = nn.Embedding(rows, width), nn.Embedding(rows, width)
        self.relations = nn.Embedding(relations, width) if relations else None
        for table in self.parameters():
            nn.init.normal_(table, std=0.1)

    def forward(self, subject: Tensor, candidates: Tensor, relation: Tensor | None = None) -> Tensor:
        query = self.subjects(subject)
        query = query if self.relations is None else query + self.relations(relation)
        return (self.candidates(candidates) * query.unsqueeze(1)).sum(-1)


def word_vectors(data: Corpus, width: int = 32, vocabulary: int = 16384, batch_size: int = 1024) -> ModuleTask:
    """Skip-gram (Mikolov et al. 2013): two tables pick the token two places on among 16 candidates."""
    texts = shuffled(data.texts)
    tokens = rows_of(texts, learn_subwords(texts, vocabulary), 3)[:_MOST_ROWS]
    return lookup_task(
        {"subject": tokens[:, 0]}, tokens[:, 2], (vocabulary, width, 0), batch_size, f"{data.name}_words"
    )


def knowledge_graph(data: Corpus, width: int = 16, least_links: int = 4, batch_size: int = 1024) -> ModuleTask:
    """Tables pick the other end of a link among 16 candidates, among the documents with `least_links` or more."""
    links = torch.tensor(data.get_required("links"))
    links = links[fixed_shuffle(len(links))]
    links = links[(links[:, ::2].flatten().bincount()[links[:, ::2]] >= least_links).all(1)][:_MOST_ROWS]
    used, ends = links[:, ::2].unique(return_inverse=True)
    sizes = len(used), width, int(links[:, 1].max()) + 1
    return lookup_task(
        {"subject": ends[:, 0], "relation": links[:, 1]}, ends[:, 1], sizes, batch_size, f"{data.name}_links"
    )


def lookup_task(
    columns: dict[str, Tensor], answers: Tensor, sizes: tuple[int, ...], batch_size: int, name: str
) -> ModuleTask:
    """The wrong candidates are other rows' answers, so that being frequent is no clue."""
    check_count("width", sizes[1])
    key = stream("candidates")
    candidates = answers[torch.randint(len(answers), (len(answers), _CANDIDATES), generator=key)]
    labels = torch.randint(_CANDIDATES, answers.shape, generator=key)
    columns |= {"candidates": candidates.scatter(1, labels[:, None], answers[:, None]), "labels": labels}
    return task_of(functools.partial(_Lookups, *sizes), cross_entropy, columns, batch_size, name)


class _Tower(nn.Module):
    def __init__(self, vocabulary: int, width: int, length: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        nn.init.normal_(self.positions.weight, std=0.02)
        self.block, self.out = TransformerBlock(width, max(1, width // 32), causal=False), nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        states = self.block(self.tokens(tokens) + self.positions(places))
        return F.normalize(self.out((states * (tokens > 0).unsqueeze(-1)).sum(1) / tokens.shape[1]), dim=-1)


class _TwoTowers(nn.Module):
    def __init__(self, vocabulary: int, width: int, lengths: tuple[int, int]) -> None:
        super().__init__()
        self.title, self.text = (_Tower(vocabulary, width, length) for length in lengths)

    def forward(self, title: Tensor, text: Tensor) -> Tensor:
        return 10 * self.title(title) @ self.text(text).T


def two_towers(data: Corpus, width: int = 96, vocabulary: int = 2048, batch_size: int = 128) -> ModuleTask:
    """Two small transformers, which share nothing, learn to match documents with their titles."""
    check_count("width", width)
    titles, texts = (shuffled(each)[:_MOST_PAIRS] for each in (data.get_required("titles"), data.texts))
    encode, lengths = learn_subwords(texts, vocabulary), (6, 24)
    columns = {
        "title": padded(encode([f" {title}" for title in titles]), lengths[0]),
        "text": padded(encode(texts), lengths[1]),
    }
    make = functools.partial(_TwoTowers, vocabulary, width, lengths)
    return task_of(make, contrastive_loss, columns, batch_size, f"{data.name}_two_towers")
