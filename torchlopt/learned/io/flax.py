"""flax's msgpack files, as learned_optimization, VeLO, Celo and Celo2 write them."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchlopt.learned.rule import Theta
from torchlopt.learned.rules.elementwise.velo import STACK

_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32, "float64": torch.float64}
_ARRAY_TYPES = (1, 3)
_MAX_CONTAINERS, _MAX_ENTRIES, _MAX_DEPTH = 1024, 256, 8


def read(path: Path) -> Theta:
    """The weights, with the levels of their keys joined by "/"."""
    content = path.read_bytes()
    if content[0] not in (*range(0x81, 0x90), 0xDE, 0xDF):
        raise ValueError("It is neither a safetensors file nor a flax msgpack file. Check the path.")
    tree = _unpack(content)
    # A checkpoint holds the weights beside its step, or as the first of a tuple.
    for wrapper in ("0", "params"):
        if isinstance(tree.get(wrapper), dict):
            tree = tree[wrapper]
    theta = {key: _tensor(key, value) for key, value in _leaves(tree, ())}
    # Celo2 has VeLO's keys, but one network where VeLO has an axis of several.
    is_celo2 = f"{STACK}b0" in theta and theta[f"{STACK}b0"].ndim == 1 and all(key.startswith(STACK) for key in theta)
    return {_celo2_key(key.removeprefix(STACK)): value for key, value in theta.items()} if is_celo2 else theta


def _celo2_key(key: str) -> str:
    if layer := re.fullmatch(r"([wb])([1-9]\d{0,2})", key):
        return f"dense_{layer[1]}.{int(layer[2]) - 1}"
    return key.replace("__", ".")


def _unpack(content: bytes) -> Any:
    try:
        import msgpack
    except ImportError:
        raise ImportError("Reading flax's weight files needs msgpack. Run: pip install msgpack") from None
    containers = iter(range(_MAX_CONTAINERS))

    def count(container: Any) -> Any:
        if next(containers, None) is None:
            raise ValueError(f"more than {_MAX_CONTAINERS} maps and lists")
        return container

    try:
        return msgpack.unpackb(
            content, object_hook=count, list_hook=count, max_map_len=_MAX_ENTRIES, max_array_len=_MAX_ENTRIES
        )
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise ValueError(
            f"It is truncated, damaged or too large for a rule's weights ({error}). Copy it again."
        ) from None


def _leaves(tree: dict[Any, Any], path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if len(path) > _MAX_DEPTH:
        raise ValueError(f"Its keys are nested more than {_MAX_DEPTH} deep, which no rule's are.")
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*path, str(key)))
        else:
            yield "/".join((*path, str(key))), value


def _tensor(key: str, value: Any) -> Tensor:
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float64)
    if getattr(value, "code", None) not in _ARRAY_TYPES:
        found = f"msgpack's extension type {value.code}" if hasattr(value, "code") else f"a {type(value).__name__}"
        raise ValueError(f"Its entry {key!r} is {found}, not an array.")
    match _unpack(value.data):
        case [list(shape), str(dtype), bytes(data)] if all(type(n) is int and 0 < n < 2**31 for n in shape):
            if dtype not in _DTYPES:
                raise ValueError(f"Its entry {key!r} has the dtype {dtype!r}, and must be one of {', '.join(_DTYPES)}.")
            if len(shape) > 8 or math.prod(shape) * _DTYPES[dtype].itemsize != len(data):
                raise ValueError(f"Its entry {key!r} claims the shape {shape}, and has {len(data):,} bytes.")
            return torch.frombuffer(bytearray(data), dtype=_DTYPES[dtype]).view(shape)
    raise ValueError(f"Its entry {key!r} is damaged: an array is a shape, a dtype and bytes.")
