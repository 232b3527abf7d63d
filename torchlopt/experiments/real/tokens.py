"""From a corpus to tensors, and from those to a task."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchlopt._checks import check_count
from torchlopt._extras import require
from torchlopt.tasks import ModuleTask
from torchlopt.tasks.calls import LossFn
from torchlopt.tasks.tables import fixed_shuffle

_MOST_VALID_ROWS, _DOCUMENTS_AT_ONCE, _MOST_CHARACTERS_TO_LEARN = 4096, 1024, 2**26


def shuffled(values: Sequence[Any], documents: int | None = None) -> list[Any]:
    """In a fixed order, and at most `documents` of them."""
    if documents is not None:
        check_count("documents", documents)
    return [values[place] for place in fixed_shuffle(len(values))[:documents].tolist()]


def first_of(texts: Sequence[str], characters: int) -> list[str]:
    """Those that begin within this many characters."""
    starts = itertools.accumulate(map(len, texts), initial=0)
    return [text for text, start in zip(texts, starts, strict=False) if start < characters]


def learn_subwords(texts: Sequence[str], vocabulary: int) -> Callable[[list[str]], list[list[int]]]:
    """Byte-pair encoding, learned on the first texts. The number 0 is left for padding."""
    check_count("vocabulary", vocabulary, minimum=258)
    tokenizer, sample = require("tokenizers").ByteLevelBPETokenizer(), first_of(texts, _MOST_CHARACTERS_TO_LEARN)
    tokenizer.train_from_iterator(sample, vocabulary, show_progress=False, special_tokens=["<padding>"])
    return lambda batch: [encoded.ids for encoded in tokenizer.encode_batch(batch)]


def rows_of(texts: Iterable[str], encode: Callable[[list[str]], list[list[int]]], length: int) -> Tensor:
    """The texts' tokens end to end, with a line break after each, cut into rows that do not overlap."""
    check_count("context", length, minimum=2)
    lines, parts = (f"{text}\n" for text in texts), [np.zeros(0, np.int64)]
    while batch := list(itertools.islice(lines, _DOCUMENTS_AT_ONCE)):
        parts.append(np.fromiter(itertools.chain.from_iterable(encode(batch)), np.int64))
    tokens = torch.from_numpy(np.concatenate(parts))
    if len(tokens) < 10 * length:
        raise ValueError(f"The text has {len(tokens)} tokens, and needs {10 * length}. Give more, or lower context.")
    return tokens[: len(tokens) // length * length].view(-1, length)


def padded(rows: Sequence[list[int]], length: int) -> Tensor:
    """Cut off, or filled up with 0."""
    return torch.tensor([row[:length] + [0] * (length - len(row)) for row in rows])


def task_of(
    make_module: Callable[[], nn.Module],
    loss_fn: LossFn | None,
    columns: dict[str, Any],
    batch_size: int,
    name: str,
    training_rows: int | None = None,
) -> ModuleTask:
    """The last tenth of the rows, or the last 4,096, are the validation split. Or all after `training_rows` are."""
    rows = len(next(iter(columns.values())))
    cut = rows - min(max(rows // 10, 1), _MOST_VALID_ROWS)
    if training_rows is not None:
        check_count("rows", cut := training_rows, maximum=rows - 1)
    train, valid = ({key: values[part] for key, values in columns.items()} for part in (slice(cut), slice(cut, None)))
    return ModuleTask(make_module, loss_fn, train, batch_size, valid_data=valid, name=name)
