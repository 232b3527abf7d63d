"""Fine-tuning pretrained language models, which are loaded by name."""

import functools
from typing import Any

import torch

from torchlopt._checks import check_count
from torchlopt._extras import require
from torchlopt.experiments.real import hub
from torchlopt.experiments.real.corpora import Corpus
from torchlopt.experiments.real.tokens import first_of, rows_of, shuffled, task_of
from torchlopt.tasks import ModuleTask
from torchlopt.tasks.tables import fixed_shuffle

# Fine-tuning reads far fewer, and the rest would only be tokenized.
_MOST_DOCUMENTS, _MOST_CHARACTERS = 20_000, 2**21


def encoder(
    data: Corpus,
    model: str,
    context: int = 32,
    batch_size: int = 16,
    lora_rank: int | None = None,
    documents: int = _MOST_DOCUMENTS,
    rows: int | None = None,
) -> ModuleTask:
    """An encoder, with a new head, learns each document's label: all of it, or adapters of `lora_rank`.

    Of the `documents` that are read, `rows` are trained on, and the others validate.
    """
    labels = data.get_required("labels")
    columns = _tokenized(model, shuffled(data.texts, documents), context)
    columns["labels"] = torch.tensor(shuffled(labels, documents))
    make = functools.partial(hub.load, "AutoModelForSequenceClassification", model, num_labels=max(labels) + 1)
    return task_of(_adapted(make, lora_rank, "SEQ_CLS"), None, columns, batch_size, f"{data.name}_encoder", rows)


def decoder(
    data: Corpus,
    model: str,
    context: int = 64,
    batch_size: int = 4,
    lora_rank: int | None = None,
    documents: int | None = None,
    rows: int | None = None,
    trim_vocabulary: bool = False,
) -> ModuleTask:
    """A causal language model goes on learning: all of it, or adapters of `lora_rank` on its attention.

    Args:
        rows: So many runs of `context` tokens are trained on, and the rest of the `documents` validate.
        trim_vocabulary: Keep only the tokens that occur. In a small model the others are most of the work.
    """
    tokenizer = hub.load("AutoTokenizer", model)
    texts = data.texts if data.titles is None else list(map("{}: {}".format, data.titles, data.texts))
    texts = first_of(shuffled(texts, documents), _MOST_CHARACTERS)
    tokens = rows_of(texts, lambda batch: tokenizer(batch, add_special_tokens=False).input_ids, context)
    make: Any = functools.partial(hub.load, "AutoModelForCausalLM", model, use_cache=False)
    if trim_vocabulary:
        used, tokens = tokens.unique(return_inverse=True)
        make = functools.partial(_trimmed, make, used)
    columns = {"input_ids": tokens, "labels": tokens}
    return task_of(_adapted(make, lora_rank), None, columns, batch_size, f"{data.name}_decoder", rows)


def encoder_decoder(data: Corpus, model: str, context: int = 32, answer: int = 8, batch_size: int = 16) -> ModuleTask:
    """All of an encoder-decoder learns to name what a document explains."""
    rows, titles = fixed_shuffle(len(data.texts))[:_MOST_DOCUMENTS].tolist(), data.get_required("titles")
    # A gloss's examples, after the semicolon, hold the word itself.
    columns = _tokenized(model, [data.texts[row].partition(";")[0] for row in rows], context)
    answers = _tokenized(model, [titles[row] for row in rows], answer)
    columns["labels"] = answers["input_ids"].masked_fill(answers["attention_mask"] == 0, -100)
    make = functools.partial(hub.load, "AutoModelForSeq2SeqLM", model, use_cache=False)
    return task_of(make, None, columns, batch_size, f"{data.name}_encoder_decoder")


def _tokenized(model: str, texts: list[str], length: int) -> dict[str, torch.Tensor]:
    check_count("context", length, minimum=2)
    found = hub.load("AutoTokenizer", model)(texts, max_length=length, truncation=True, padding="max_length")
    return {key: torch.tensor(found[key]) for key in ("input_ids", "attention_mask")}


def _trimmed(make: Any, used: torch.Tensor) -> Any:
    model = make()
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    for tensor in {param for module in ends for param in module.parameters()}:
        tensor.data[: len(used)] = tensor.data[used]
    model.resize_token_embeddings(len(used))
    return model


def _adapted(make: Any, rank: int | None, kind: str | None = None) -> Any:
    if rank is None:
        return make
    check_count("lora_rank", rank)
    return functools.partial(_with_adapters, make, rank, kind)


def _with_adapters(make: Any, rank: int, kind: str | None = None) -> Any:
    peft = require("peft")
    return peft.get_peft_model(make(), peft.LoraConfig(r=rank, lora_alpha=2 * rank, task_type=kind))
