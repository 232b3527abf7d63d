"""Starting a command under Hydra, and turning Hydra's and a config's faults into one message."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import resources
from pathlib import Path
from typing import Any

import hydra
import torch
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException, HydraException, InstantiationException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from torchlopt._checks import check_count
from torchlopt._files import write_atomically
from torchlopt._internals import hydras_parser
from torchlopt._random import drawing_from, stream
from torchlopt._stored.configs import upgrade_config
from torchlopt.experiments.errors import RunError
from torchlopt.experiments.workers import end_with, tied_joblib_workers
from torchlopt.learned.io.sources import DEFAULT_WEIGHTS, SHIPPED_WEIGHTS

OmegaConf.register_new_resolver(
    "torchlopt.weights_for",
    lambda rule: SHIPPED_WEIGHTS["helm"] if rule.endswith(".HelmV1") else DEFAULT_WEIGHTS,
    replace=True,
)


def launch(run: Callable[[DictConfig, Path], None], config_name: str) -> None:
    """Call `run(config, output folder)` for the command line's config, or for each of a sweep's."""

    failures: list[RunError] = []
    command_pid = os.getpid()

    def job(config: DictConfig) -> None:
        folder = Path(HydraConfig.get().runtime.output_dir)
        # Jobs on a cluster are its scheduler's to stop.
        if HydraConfig.get().launcher._target_.endswith(".LocalLauncher") and os.getpid() != command_pid:
            end_with(command_pid)
        try:
            with setting_up():
                _complete(config, defaults := _shipped_keys(config_name))
                _check_keys(config, defaults)
                _apply_shared_settings(config)
            with _writing_to(folder):
                run(config, folder)
        except RunError as error:
            # Hydra made the folder before the config could be checked.
            with suppress(OSError):
                folder.rmdir()
            if HydraConfig.get().mode is RunMode.MULTIRUN:
                raise
            # Raised through Hydra, it would gain a line that helps only in a sweep.
            failures.append(error)

    # The user's own _target_ modules lie here.
    sys.path.append(str(Path.cwd()))
    try:
        with tied_joblib_workers():
            _run_hydra(job, config_name)
    except (CompactHydraException, HydraException, OmegaConfBaseException) as error:
        raise RunError(_config_fault(error)) from None
    except UnicodeDecodeError as error:
        raise RunError(f"A config file is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        raise RunError(f"A config file is not valid YAML. Indent with spaces, and check here:\n{error}") from None
    if failures:
        raise failures[0]


def _run_hydra(job: Callable[[DictConfig], None], config_name: str) -> None:
    """`hydra.main`, made to raise its errors and to take flags between overrides. It leaves nothing changed."""
    full_error, os.environ["HYDRA_FULL_ERROR"] = os.environ.get("HYDRA_FULL_ERROR"), "1"
    try:
        with hydras_parser() as parser:
            # Hydra takes overrides only in one unbroken row.
            overrides = parser.parse_intermixed_args().overrides
            sys.argv[1:] = sorted(sys.argv[1:], key=lambda word: word not in overrides)
            hydra.main("pkg://torchlopt.conf", config_name, version_base="1.3")(job)()
    finally:
        del os.environ["HYDRA_FULL_ERROR"]
        if full_error is not None:
            os.environ["HYDRA_FULL_ERROR"] = full_error


@contextmanager
def setting_up() -> Iterator[None]:
    """Report what goes wrong in here as a fault of the config. TORCHLOPT_TRACEBACK=1 shows where it arose."""
    try:
        yield
    except (ValueError, TypeError, OSError, ImportError, InstantiationException, OmegaConfBaseException) as error:
        if os.environ.get("TORCHLOPT_TRACEBACK"):
            raise
        cause: BaseException = error
        while isinstance(cause, InstantiationException) and cause.__cause__:
            cause = cause.__cause__
        raise RunError(_config_fault(cause)) from None


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if os.environ.get("TORCHLOPT_TRACEBACK"):
            raise
        raise RunError(f"The run in {folder} failed: {error}. Mend that and run it again.") from None


def build(config: Any, *arguments: Any, **keywords: Any) -> Any:
    """Call a config's `_target_`. Its own values arrive as plain lists and dicts, and ours untouched."""
    return hydra.utils.instantiate(config, _convert_="all", _partial_=True)(*arguments, **keywords)


def without(config: Any, *keys: str) -> Any:
    """A config's values, less the keys that are ours and not its `_target_`'s."""
    if not isinstance(config, DictConfig) or "_target_" not in config:
        raise ValueError(f"A task or optimizer needs a _target_, the function or class to call. Got {config!r:.200}.")
    return {name: value for name, value in values_of(config).items() if name not in keys}


def values_of(config: Any, resolve: bool = True) -> Any:
    """A config as plain lists and dicts."""
    return OmegaConf.to_container(config, resolve=resolve)


def build_task(config: Any, seed: int) -> Any:
    """A config's task. A module that the config builds itself gets its weights from `seed`."""
    with drawing_from(stream(seed, "task")):
        return build(without(config, "benchmark"))


def choose_device(name: str) -> torch.device:
    """The device that the config's `device` means. Under torchrun, "auto" and "cuda" take the rank's own GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        device = torch.device(name)
        torch.zeros((), device=device).item()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"device={name} cannot be used ({cause}). Try device=auto or device=cpu.") from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def autocast_dtype(name: str | None, key: str = "autocast") -> torch.dtype | None:
    """The type that a config's `autocast` means."""
    if name not in (None, "bfloat16"):
        raise ValueError(f"{key} must be null or bfloat16, got {name!r}.")
    return torch.bfloat16 if name else None


def check_folder_is_fixed() -> None:
    """The default folder is named by the time, which differs between ranks and restarts."""
    overrides = HydraConfig.get().overrides
    chosen = {override.partition("=")[0].lstrip("+") for override in (*overrides.task, *overrides.hydra)}
    own_config = HydraConfig.get().job.config_name not in ("train", "meta_train", "fine_tune", "helm_v2", "helm_v3")
    if "TORCHELASTIC_RUN_ID" in os.environ and not own_config and not chosen & {"out", "hydra.run.dir"}:
        raise ValueError("Under torchrun, set out=FOLDER, so that all ranks and restarts find the same checkpoint.")


def record_config(config: DictConfig, folder: Path) -> None:
    """Keep the accepted config beside the run's results."""
    write_atomically(folder / "config.yaml", OmegaConf.to_yaml(config, resolve=True).encode())


def _complete(config: DictConfig, defaults: dict[str, Any]) -> None:
    """The config may be a user's own file, or the config.yaml of an earlier run."""
    given = values_of(config, resolve=False)
    with open_dict(config):
        for key, value in (defaults | upgrade_config(given)).items():
            if key not in ("defaults", "hydra") and given.get(key, ...) != value:
                config[key] = value
        # A run records how many ranks it had, and which search asked for it. Neither is a setting.
        for key in given.keys() & {"ranks", "extends"}:
            del config[key]


def _check_keys(config: DictConfig, defaults: dict[str, Any]) -> None:
    """Hydra accepts any key that is added with +, or that a user's own file holds."""
    groups = {entry.name for entry in resources.files("torchlopt.conf").iterdir() if entry.is_dir()}
    sections = [key for key, section in defaults.items() if key != "hydra" and isinstance(section, dict)]
    unknown = [f"{key}.{inner!s}" for key in sections for inner in config[key] if inner not in defaults[key]]
    if unknown := unknown or [str(key) for key in config if key not in groups and key not in defaults]:
        raise ValueError(_unknown_key(unknown[0]))
    if missing := sorted(OmegaConf.missing_keys(config)):
        raise ValueError(f"{missing[0]} has no value. Add {missing[0]}=... to the command.")


def _shipped_keys(config_name: str) -> dict[str, Any]:
    """A shipped config, merged with those that it extends."""
    own = yaml.safe_load(resources.files("torchlopt.conf").joinpath(f"{config_name}.yaml").read_text())
    bases = [_shipped_keys(name) for name in own["defaults"] if isinstance(name, str) and name != "_self_"]
    return values_of(OmegaConf.merge(*bases, own), resolve=False)


def _unknown_key(key: str) -> str:
    return f"There is no config key {key!r}. Add --help to see the keys."


def _apply_shared_settings(config: DictConfig) -> None:
    check_count("seed", config.seed, minimum=0)
    check_count("steps", config.steps)
    check_count("log_every", config.log_every)
    if config.threads is not None:
        check_count("threads", config.threads)
        torch.set_num_threads(config.threads)


def _config_fault(error: BaseException) -> str:
    message = str(error).partition("\nConfig search path")[0].strip()
    # Hydra's advice to add the key with + would only hide the typo.
    if unknown := re.match(r"Could not override '([^']+)'\.\s+To append", message):
        return _unknown_key(unknown[1])
    return message
