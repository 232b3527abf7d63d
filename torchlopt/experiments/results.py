"""`Result`: what a training run leaves behind, as one JSON file, or with others in one export."""

import dataclasses
import gzip
import hashlib
import json
import math
import os
import platform
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from torchlopt._files import naming, write_atomically
from torchlopt._stored.results import upgrade_result, without_later_defaults

FILE_NAME = "result.json"
FORMAT, FORMAT_VERSION = "torchlopt-result", 2
MAX_BYTES, MAX_RUNS = 2**22, 100_000
_EXPORT_SUFFIX = ".jsonl.gz"
STATUSES = ("finished", "diverged", "crashed")
# The settings that a sweep can tune. Any other setting makes another entry in the report.
TUNABLE = ("lr", "weight_decay", "embedding_lr_factor", "schedule")
RATES = ("lr", "embedding_lr_factor")
_CONDITIONS = {"shuffle": False, "accumulate": 1, "autocast": None, "clip": None, "ranks": 1}


@dataclass
class Result:
    """One run.

    Attributes:
        task, optimizer: Their names in reports.
        config: All settings, with `lr_factor` multiplied into `optimizer.lr`.
        curve: For each stretch of the run: the steps and seconds at its end, and its mean loss.
        train_loss, valid_loss: Of the final model, on fixed batches. Infinite unless the run finished.
        inputs: The SHA-256 of each file that the task and the optimizer name.
        validation: For "valid_loss" and each metric, rows of steps, seconds and its value.
        warnings: What went wrong without ending the run.
        data: A checksum of one batch, if known.
    """

    task: str
    optimizer: str
    config: dict[str, Any]
    status: str = "crashed"
    error: str = ""
    environment: dict[str, Any] = field(default_factory=dict)
    curve: list[list[float]] = field(default_factory=list)
    train_loss: float = math.inf
    valid_loss: float = math.inf
    inputs: dict[str, str] = field(default_factory=dict)
    validation: dict[str, list[list[float]]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    data: str = ""

    @property
    def conditions(self) -> dict[str, Any]:
        """The settings, besides the task's and the budget, that change what is learned and are not at their default."""
        return {key: self.config[key] for key, usual in _CONDITIONS.items() if self.config.get(key, usual) != usual}

    @property
    def problem(self) -> str:
        """What runs must share to be compared."""
        task = {key: value for key, value in self.config["task"].items() if key != "benchmark"}
        return digest([task, self.config["steps"], self.config["valid_batches"], *filter(None, [self.conditions])])

    @property
    def trial(self) -> str:
        """What the seeds of one setting of an optimizer share."""
        return digest(self.settings)

    @property
    def settings(self) -> dict[str, Any]:
        """Those of the optimizer that tell one trial from another."""
        return without_later_defaults({key: value for key, value in self.config["optimizer"].items() if key != "tune"})

    def as_json(self) -> str:
        """One line."""
        values = {name: None if value == math.inf else value for name, value in dataclasses.asdict(self).items()}
        return json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION, **values}, default=str)

    def save(self, folder: Path) -> None:
        """Write the file whole, or not at all."""
        write_atomically(folder / FILE_NAME, self.as_json().encode())

    @classmethod
    def load(cls, path: Path) -> "Result":
        """Undo `save`."""
        with naming(path):
            if path.stat().st_size > MAX_BYTES:
                raise ValueError(f"It has more than {MAX_BYTES:,} bytes, so it is no run's result. Move it away.")
            return cls.from_json(path.read_bytes())

    @classmethod
    def from_json(cls, text: bytes) -> "Result":
        """Undo `as_json`."""
        try:
            values = upgrade_result(json.loads(text))
            if values["format"] != FORMAT:
                raise ValueError(values["format"])
            if (version := values["format_version"]) in range(1, FORMAT_VERSION + 1):
                found = {part.name: values[part.name] for part in dataclasses.fields(cls)}
                return cls(**found | {name: math.inf for name in found if found[name] is None})._checked()  # type: ignore[arg-type]
            problem = f"It has format version {version}, and this torchlopt reads {FORMAT_VERSION}. Upgrade it."
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            problem = "It is damaged, or is no run's result. Delete it, and a sweep will repeat that run."
        raise ValueError(problem)

    def _checked(self) -> "Result":
        self.curve = _checked_curve(self.curve)
        self.validation = {name: _checked_curve(points) for name, points in self.validation.items()}
        self.train_loss, self.valid_loss = float(self.train_loss), float(self.valid_loss)
        if self.config.get("target") is not None:
            self.config["target"] = float(self.config["target"])
        texts = [self.task, self.optimizer, self.error, self.problem, self.trial, self.data]
        texts += [*self.warnings, *self.inputs.values()]
        is_whole = self.status in STATUSES and (self.curve or self.status != "finished")
        is_whole = is_whole and not math.isnan(self.train_loss) and isinstance(self.config["optimizer"], dict)
        if not (is_whole and all(isinstance(text, str) for text in texts) and isinstance(self.config["seed"], int)):
            raise ValueError
        return self


def tuned_keys(optimizer: Mapping[str, Any]) -> tuple[str, ...]:
    """The settings of this config that a sweep tunes. Its `tune` lists them, or is true for the rates."""
    tune = optimizer.get("tune", True)
    wanted = tune if isinstance(tune, list) else RATES if tune else ()
    return tuple(key for key in TUNABLE if key in wanted and key in optimizer)


def export_results(path: Path, results: Iterable[Result]) -> None:
    """A line of JSON for each, so that tuned baselines need not run again. Crashes and folders are left out."""
    if not path.name.endswith(_EXPORT_SUFFIX):
        raise ValueError(f"The name of a file of results must end in {_EXPORT_SUFFIX}, got {path}.")
    kept = (dataclasses.replace(run, config=run.config | {"out": None}) for run in results if run.status != "crashed")
    lines = sorted({f"{run.as_json()}\n" for run in kept})
    write_atomically(path, gzip.compress("".join(lines).encode(), mtime=0))


def load_exported(path: Path) -> Iterator[Result]:
    """Undo `export_results`."""
    with naming(path), gzip.open(path) as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(MAX_BYTES), b"")):
                if number == MAX_RUNS:
                    raise ValueError(f"It has more than {MAX_RUNS:,} results, which is the limit.")
                yield Result.from_json(line)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise ValueError("It is damaged, or is not what `torchlopt report --export` writes.") from None


def _checked_curve(points: Any) -> list[list[float]]:
    curve = [[int(steps), float(seconds), float(value)] for steps, seconds, value in points]
    if not all(math.isfinite(number) for point in curve for number in point):
        raise ValueError
    return curve


def digest(value: Any) -> str:
    """A short name for some settings."""
    return hashlib.blake2b(json.dumps(value, sort_keys=True, default=str).encode(), digest_size=5).hexdigest()


def environment(device: torch.device, optimizer: object) -> dict[str, Any]:
    """The versions, hardware and threads of this process."""
    versions = {"python": platform.python_version(), "torchlopt": metadata.version("torchlopt")}
    package = __import__(type(optimizer).__module__.partition(".")[0])
    versions |= {
        module.__name__: str(module.__version__) for module in (torch, package) if hasattr(module, "__version__")
    }
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else _processor()
    return {"versions": versions, "hardware": hardware, "cores": os.cpu_count(), "threads": torch.get_num_threads()}


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
