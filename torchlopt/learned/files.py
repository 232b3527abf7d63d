"""Weight files: safetensors, with the format version, the rule and its settings in the metadata."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from torchlopt._files import write_atomically
from torchlopt.learned.rule import RULES, Rule, Theta, check_shapes, check_theta, rule_name, settings_of

FORMAT = "torchlopt-weights"
FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**30
MAX_HEADER_BYTES = 2**20


def save(path: str | os.PathLike[str], rule: Rule, theta: Theta) -> None:
    """Write `rule` and its weights to one file. It is replaced whole or not at all."""
    if RULES.get(rule_name(rule)) is not type(rule):
        raise ValueError(
            f"{type(rule).__name__} cannot be saved, since a file could not name it. "
            'Make it a dataclass that inherits from torchlopt.learned.Rule and sets its own name = "...".'
        )
    check_theta(rule, theta)
    check_values(theta)
    tensors = {name: value.detach().to("cpu", copy=True).contiguous() for name, value in theta.items()}
    metadata = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "rule": rule.name}
    metadata["settings"] = json.dumps(settings_of(rule))
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def load(path: str | os.PathLike[str], **settings: Any) -> tuple[Rule, Theta]:
    """Read a rule and its weights. No code in the file is ever run.

    Args:
        path: A file that `save` or `torchlopt meta-train` wrote.
        **settings: Replace the file's settings, such as `step_mult`.
    """
    path = Path(path).expanduser()
    _check_file(path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            rule = _rule_from(file.metadata() or {}, settings)
            check_shapes(rule, {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()})  # noqa: SIM118
            # The copies keep the weights from changing with the file that they were mapped from.
            theta = {name: file.get_tensor(name).clone() for name in rule._shapes()}
        check_values(theta)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). Copy or save it again.") from None
    except ValueError as error:
        raise ValueError(f"Cannot load {path}. {error}") from None
    return rule, theta


def check_values(theta: Theta) -> None:
    """Refuse weights that would turn every parameter into NaN."""
    for name, value in theta.items():
        if value.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise ValueError(f"The weight {name!r} is {value.dtype}, and must be a floating-point tensor.")
        if not value.isfinite().all():
            raise ValueError(f"The weight {name!r} is not finite. Take weights from before meta-training diverged.")


def build_rule(name: str, settings: Mapping[str, Any]) -> Rule:
    """The rule called `name`."""
    if name not in RULES:
        raise ValueError(
            f"The rule {name!r} is unknown; the known ones are {', '.join(sorted(RULES))}. "
            "Import the module that defines it, or upgrade torchlopt."
        )
    known = getattr(RULES[name], "__dataclass_fields__", {})
    try:
        return RULES[name](**settings)
    except TypeError as error:
        unknown = [key for key in settings if key not in known]
        raise ValueError(f"The rule {name!r} has no setting {unknown[0]!r}." if unknown else f"{error}.") from None


def _check_file(path: Path) -> None:
    if not path.is_file():
        found = "is a folder, not a weight file" if path.is_dir() else "does not exist"
        raise FileNotFoundError(f"{path} {found}. Make one with `torchlopt meta-train` or torchlopt.learned.save.")
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, and a weight file may have {MAX_FILE_BYTES:,}. Is it a model's?")
    with path.open("rb") as file:
        start = file.read(9)
    if len(start) < 9:
        raise ValueError(f"{path} is truncated: it has only {size} bytes. Copy or save it again.")
    if start[8:] != b"{":
        is_pickle = start.startswith((b"PK\x03\x04", b"\x80"))
        found = "a pickle or a torch.save archive, which could run code" if is_pickle else "not a safetensors file"
        raise ValueError(f"{path} is {found}. Write weights with torchlopt.learned.save.")
    if (claimed := int.from_bytes(start[:8], "little")) > MAX_HEADER_BYTES:
        raise ValueError(f"{path} claims a header of {claimed:,} bytes, and a weight file's may have {MAX_HEADER_BYTES:,}.")


def _rule_from(metadata: Mapping[str, str], overrides: Mapping[str, Any]) -> Rule:
    if metadata.get("format") != FORMAT:
        raise ValueError("It is a safetensors file, but holds no torchlopt rule. Write one with torchlopt.learned.save.")
    if (version := metadata.get("format_version")) != str(FORMAT_VERSION):
        raise ValueError(f"It has format version {version}, and this torchlopt reads {FORMAT_VERSION}. Upgrade torchlopt.")
    try:
        settings = {**json.loads(metadata["settings"])}
    except (KeyError, TypeError, ValueError, RecursionError):
        raise ValueError("Its settings are damaged. Copy or save it again.") from None
    return build_rule(metadata.get("rule", ""), {**settings, **overrides})
