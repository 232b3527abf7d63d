"""The packages that only some commands, optimizers and tasks need, and the extras that bring them."""

import importlib
import importlib.util
from pathlib import Path
from typing import Any

_PACKAGES = {
    "tables": "pandas",
    "experiments": "filelock hydra joblib matplotlib mlxtend omegaconf psutil sklearn tensorboard tqdm yaml",
    "baselines": "prodigyopt pytorch_optimizer",
    "models": "peft PIL tokenizers transformers",
    "real": "pydataset",
}
EXTRAS = {package: extra for extra, packages in _PACKAGES.items() for package in packages.split()}


def missing_package(name: Any) -> str | None:
    """The package of a module or a `_target_`, if it is an extra's and is not installed."""
    package = str(name).partition(".")[0]
    return package if package in EXTRAS and importlib.util.find_spec(package) is None else None


def needs_extra(what: str, package: str) -> str:
    """The message for that."""
    extra = EXTRAS[package]
    return f'{what} needs {package}, from the extra {extra!r}. In a clone of torchlopt, run: pip install ".[{extra}]"'


def require(module: str, what: str = "This task") -> Any:
    """Import it, or name its extra."""
    if package := missing_package(module):
        raise ImportError(needs_extra(what, package))
    return importlib.import_module(module)


def package_folder(package: str) -> Path:
    """Where it is installed, for its data files. It is not imported."""
    if (spec := importlib.util.find_spec(package)) is None or spec.origin is None:
        raise ImportError(needs_extra("This task", package))
    return Path(spec.origin).parent
