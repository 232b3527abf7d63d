"""Text as windows of characters."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchlopt._checks import check_count

# Characters numbered at a time, so that the tokens are the only large array.
_CHUNK = 2**18


class TextData(NamedTuple):
    """Splits of tokens. Each distinct character is one token, numbered below `vocabulary`."""

    name: str
    vocabulary: int
    train: Tensor
    valid: Tensor


def load_python_docs() -> TextData:
    """The language reference that Python ships for `help()`: about 0.5 MB of English and code (PSF licence).

    Its text changes a little between versions of Python.
    """
    from pydoc_data.topics import topics

    return text_data("python_docs", "\n".join(dict.fromkeys(topics[name] for name in sorted(topics))))


def text_data(name: str, text: str) -> TextData:
    """The last tenth of `text` is the validation split."""
    alphabet, tokens = np.array(sorted(map(ord, set(text))), np.uint32), torch.empty(len(text), dtype=torch.int64)
    for start in range(0, len(text), _CHUNK):
        codes = np.frombuffer(text[start : start + _CHUNK].encode("utf-32-le"), "<u4")
        tokens[start : start + _CHUNK] = torch.from_numpy(alphabet.searchsorted(codes))
    cut = len(tokens) * 9 // 10
    return TextData(name, len(alphabet), tokens[:cut], tokens[cut:])


def windows(tokens: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Every run of `length` tokens, and the same runs one token on. Both are views."""
    check_count("context", length)
    if len(tokens) <= length:
        raise ValueError(
            f"A split of the text has {len(tokens)} characters, too few for a context of {length}. "
            f"Give at least {10 * (length + 1)} characters in all, or lower context."
        )
    runs = tokens.unfold(0, length + 1, 1)
    return runs[:, :-1], runs[:, 1:]
