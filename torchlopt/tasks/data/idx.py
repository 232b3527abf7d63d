"""Reading IDX files of bytes, the format of MNIST and its kin."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor

from torchlopt._files import naming

MAX_BYTES = 2**30
_UNSIGNED_BYTES = b"\0\0\x08"


def read_idx(path: Path, rank: int) -> Tensor:
    """The uint8 array in a plain or gzipped file. The content decides, since browsers unpack and keep the name."""
    with naming(path), path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            header = file.read(4 + 4 * rank)
            if header[:4] != (_UNSIGNED_BYTES + bytes([rank]))[: len(header)]:
                raise ValueError(f"It is not an IDX file of bytes with {rank} axes: it starts with {header[:4]!r}.")
            shape = struct.unpack(f">{rank}I", header[4:])
            size = math.prod(shape)
            if not 0 < size <= MAX_BYTES:
                raise ValueError(f"It claims the shape {shape}, and may hold from 1 to {MAX_BYTES:,} bytes.")
            content = file.read(size + 1)
        except (EOFError, gzip.BadGzipFile, struct.error, zlib.error):
            raise ValueError("It is truncated or damaged. Fetch it again.") from None
        if len(content) != size:
            problem = "is truncated" if len(content) < size else "has bytes past its end"
            raise ValueError(f"It {problem}: its shape {shape} takes {size:,} bytes. Fetch it again.")
    return torch.frombuffer(bytearray(content), dtype=torch.uint8).view(shape)
