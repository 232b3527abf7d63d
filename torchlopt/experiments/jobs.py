"""The runs of a sweep: each in a process of its own, in a folder named by its settings, and only once."""

import math
import multiprocessing
import multiprocessing.forkserver
import os
import re
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from torchlopt._stored.results import warn_of_unrecorded_inputs
from torchlopt.experiments import inputs, run, tuning, workers
from torchlopt.experiments.criteria import LOSS, TRAINING_LOSS, Criterion
from torchlopt.experiments.errors import RunError
from torchlopt.experiments.folders import locked
from torchlopt.experiments.results import FILE_NAME, Result, digest, tuned_keys

# What every run would otherwise import anew. joblib's workers also need joblib known in their children.
_PRELOADED = [__name__, "torch._dynamo", "sklearn.datasets", "joblib", "pytorch_optimizer"]
_PRELOADED_FOR_REAL_TASKS = ["transformers.modeling_utils", "transformers.generation.utils", "peft"]


def run_once(result: Result, sweep: Path) -> Result:
    """Run and record `result`, unless it has finished or diverged before. A crash is recorded, then raised."""
    folder, name, settings = folder_of(result, sweep), _name(result), result.config["optimizer"]
    others = (f",{key}={settings[key]}" for key in tuned_keys(settings) if key != "lr")
    label, path = f"{result.task} {result.optimizer} {name}{''.join(others)}", folder / FILE_NAME
    _check_same_inputs(result, sweep)
    # A second sweep in the folder, or a second job with these settings, waits here and then finds the run done.
    with locked(folder, wait=True):
        if path.exists() and (earlier := _loaded(path)).status != "crashed":
            inputs.check_unchanged(earlier.inputs, result.inputs, folder)
            warn_of_unrecorded_inputs(result.inputs.keys() - earlier.inputs.keys(), path)
            return earlier
        for stale in [path, folder / "traceback.txt", *folder.glob("events.out.tfevents.*")]:
            stale.unlink(missing_ok=True)
        exit_code = _run_in_a_process(result, folder)
        if not path.exists():
            died = f"The process died with the exit code {exit_code}. A code of -9 often means no memory."
            result.error = died if exit_code else "It could not write its files. Is the disk full?"
            result.save(folder)
        result = _loaded(path)
    # The command ends with the first crash's cause, and its report lists each cause once.
    print(f"{label}: {'crashed' if result.status == 'crashed' else outcome(result)}", flush=True)
    if result.status == "crashed":
        raise RunError(f"Not every run ended. {label} {outcome(result)}")
    return result


def folder_of(result: Result, sweep: Path) -> Path:
    """Where a sweep keeps this run. Other metrics, or a mended one, make another run, and leave this one."""
    identity: list[Any] = [result.problem, result.trial, result.task, result.optimizer]
    if metrics := result.config.get("metrics"):
        identity += [
            metrics,
            sorted(found for name, found in result.inputs.items() if name in inputs.modules_of(metrics)),
        ]
    return _home(result, sweep) / f"{_safe(_name(result))},{digest(identity)}"


def trials_in(sweep: Path, result: Result) -> list[Result]:
    """The runs that tuned the settings of `result`."""
    runs = {}
    for path in sorted(_home(result, sweep).glob(f"*/{FILE_NAME}")):
        # Another job may just have removed the record of a crash.
        with suppress(FileNotFoundError):
            runs[path] = _loaded(path)
    if not (trials := tuning.trials_of(result, runs)):
        raise RunError(
            f"lr_factor=best found no run of {result.optimizer} on {result.task} in {sweep}. "
            "First sweep lr_factor with the same out=."
        )
    return trials


def outcome(result: Result) -> str:
    """How a run ended, in one line."""
    if result.status != "finished":
        return "diverged. Lower optimizer.lr." if result.status == "diverged" else f"crashed: {result.error}"
    criteria = map(Criterion, dict.fromkeys((TRAINING_LOSS, LOSS, *result.validation)))
    values = [f"{each.label} {each.sign * cost:.4g}" for each in criteria if (cost := each.cost(result)) < math.inf]
    return ", ".join([*values, f"{result.curve[-1][1]:.3g} seconds"])


def _name(result: Result) -> str:
    return f"lr={result.config['optimizer'].get('lr')},seed={result.config['seed']}"


def _check_same_inputs(result: Result, sweep: Path) -> None:
    """A task's runs all agree on each file, so the first that names it speaks for all."""
    unchecked = {name: found for name, found in result.inputs.items() if not name.endswith(".py")}
    for path in _home(result, sweep).parent.glob(f"*/*/{FILE_NAME}"):
        if not unchecked:
            return
        # Another job may just have removed the record of a crash.
        with suppress(FileNotFoundError):
            if (earlier := _loaded(path)).status != "crashed":
                inputs.check_unchanged(earlier.inputs, unchecked, sweep)
                unchecked = {name: found for name, found in unchecked.items() if name not in earlier.inputs}


def _run_in_a_process(result: Result, folder: Path) -> int:
    context: Any = multiprocessing.get_context("forkserver" if _can_fork() else "spawn")
    if _can_fork():
        is_real = str(result.config["task"].get("_target_")).startswith("torchlopt.experiments.real.")
        context.set_forkserver_preload(_PRELOADED + _PRELOADED_FOR_REAL_TASKS * is_real)
        with workers.ignoring_ctrl_c():
            multiprocessing.forkserver.ensure_running()
    process = context.Process(target=_run_and_record, args=(result, folder, torch.get_num_threads(), os.getpid()))
    process.start()
    try:
        process.join()
    finally:
        process.kill()
    return process.exitcode


def _run_and_record(result: Result, folder: Path, threads: int, parent_pid: int) -> None:
    workers.end_with(parent_pid)
    torch.set_num_threads(threads)
    # Tiny values late in a run would otherwise slow some optimizers down several times.
    torch.set_flush_denormal(True)
    try:
        run.train(result, folder, is_locked=True)
    except Exception as error:
        result.status, result.error = "crashed", (str(error) if isinstance(error, RunError) else repr(error))[:2000]
        details = traceback.format_exc()
        with suppress(OSError):
            result.save(folder)
            (folder / "traceback.txt").write_text(details, "utf-8")


def _can_fork() -> bool:
    return "forkserver" in multiprocessing.get_all_start_methods()


def _home(result: Result, sweep: Path) -> Path:
    return sweep / _safe(result.task) / _safe(result.optimizer)


def _safe(name: str) -> str:
    return re.sub(r"^$|^\.|[^\w=,.-]", "_", name, flags=re.ASCII)[:80]


def _loaded(path: Path) -> Result:
    try:
        return Result.load(path)
    except ValueError as error:
        raise RunError(str(error)) from None
