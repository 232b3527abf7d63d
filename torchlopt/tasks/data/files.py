"""A user's text and .npz files."""

import os
import unicodedata
import zipfile
import zlib
from collections.abc import Generator, Sequence
from pathlib import Path

import numpy as np

from torchlopt._files import existing_file, naming
from torchlopt.tasks.tables import TableData, table_data
from torchlopt.tasks.text import TextData, text_data

MAX_TEXT_BYTES = 2**28
MAX_ARRAY_BYTES = 2**33
MAX_CLASSES = 2**20


def load_text(path: str | os.PathLike[str], encoding: str | None = None) -> TextData:
    """A text file as characters. By default it is UTF-8."""
    path = existing_file(path, "Set the data's path to a text file.")
    with naming(path):
        return text_data(path.stem, "".join(text_lines(path, encoding)))


def load_npz(path: str | os.PathLike[str], x: str = "x", y: str = "y") -> TableData:
    """The arrays named `x` and `y`, unscaled. Integer targets are class numbers, and real ones are regressed on."""
    path = existing_file(path, "Set the data's path to an .npz file.")
    with naming(path):
        inputs, targets = arrays_in(path, (x, y), "Set the data's x and y to two of")
        if not inputs.ndim or inputs.shape[:1] != targets.shape[:1] or not inputs.size:
            raise ValueError(f"{x!r} has shape {inputs.shape} and {y!r} {targets.shape}. Both need a row per example.")
        if targets.dtype.kind == "f":
            return table_data(path.stem, inputs, targets, standardise=False)
        if targets.min() < 0 or not 0 < targets.max() < MAX_CLASSES:
            raise ValueError(
                f"{y!r} holds integers from {targets.min()} to {targets.max()}, and classes must be several, "
                f"numbered from 0 and below {MAX_CLASSES:,}. For regression, save them as floats."
            )
        labels = targets[:, 0] if targets.shape[1:] == (1,) else targets
        return table_data(path.stem, inputs, labels, int(labels.max()) + 1, standardise=False)


def text_lines(path: Path, encoding: str | None, limit: int | None = None) -> Generator[str, None, None]:
    """The lines, with one spelling of line ends and of accents, and with no byte order mark."""
    if (size := path.stat().st_size) > (limit := limit or MAX_TEXT_BYTES):
        raise ValueError(f"It has {size:,} bytes, and the limit is {limit:,}. Use a part of it, or a Dataset.")
    encoding, count, is_blank = encoding or "utf-8", 0, True
    cure = "Save it as UTF-8, or set the data's encoding, as in encoding=cp1252 or utf-16 for a file from Windows."
    try:
        with path.open(encoding=encoding) as file:
            for count, line in enumerate(file, start=1):
                if "\0" in line:
                    raise ValueError(f"It holds zero bytes, so it is not {encoding} text. {cure}")
                text = (line.removeprefix("\ufeff") if count == 1 else line).removesuffix("\x1a")
                is_blank = is_blank and not text.strip()
                yield unicodedata.normalize("NFC", text)
    except UnicodeError as error:
        count += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
        raise ValueError(f"Line {count + 1} is not {encoding} text. {cure}") from None
    except LookupError:
        raise ValueError(f"There is no text encoding {encoding!r}. {cure}") from None
    if is_blank:
        raise ValueError("It is empty.")


def arrays_in(path: Path, names: Sequence[str], cure: str = "It has only") -> list[np.ndarray]:
    """Those of an .npz file, as finite float32 or as int64. `cure` leads the list of its arrays, if one is missing."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        if size > MAX_ARRAY_BYTES:
            raise ValueError(f"It unpacks to {size:,} bytes, and the limit is {MAX_ARRAY_BYTES:,}. Use a Dataset.")
        with np.load(path, allow_pickle=False) as arrays:
            if missing := [name for name in names if name not in arrays]:
                raise ValueError(f"It has no array {missing[0]!r}. {cure} {arrays.files}.")
            return [_numbers(name, np.asarray(arrays[name])) for name in names]
    except (zipfile.BadZipFile, zlib.error, EOFError, MemoryError) as error:
        raise ValueError(f"It is not a whole .npz file ({error}). Write it with numpy.savez.") from None


def _numbers(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{name!r} holds {values.dtype}. Save real numbers or integers.")
    with np.errstate(over="ignore"):
        values = values.astype(np.float32 if values.dtype.kind == "f" else np.int64, copy=False)
    if not np.isfinite(values).all():
        raise ValueError(f"{name!r} holds values that are not finite in float32. Drop or fill those rows.")
    return values
