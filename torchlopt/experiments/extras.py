"""The packages that only some optimizers and tasks need, and the extras that bring them."""

import importlib
import importlib.util
from typing import Any

_EXTRAS = {
    "pytorch_optimizer": "baselines",
    "prodigyopt": "baselines",
    "transformers": "models",
    "tokenizers": "models",
    "peft": "models",
    "PIL": "models",
}


def missing_package(target: Any) -> str | None:
    """The package of a `_target_`, if it is an extra's and is not installed."""
    package = str(target).partition(".")[0]
    return package if package in _EXTRAS and importlib.util.find_spec(package) is None else None


def needs_extra(what: str, package: str) -> str:
    """The message for that."""
    extra = _EXTRAS[package]
    return f'{what} needs {package}, from the extra {extra!r}. In a clone of torchlopt, run: pip install ".[{extra}]"'


def require(package: str) -> Any:
    """Import it for a task."""
    if missing_package(package):
        raise ImportError(needs_extra("This task", package))
    return importlib.import_module(package)
