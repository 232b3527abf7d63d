"""The runs of a sweep: each in a process of its own, in a folder named by its settings, and only once."""

import multiprocessing
import re
import traceback
from pathlib import Path
from typing import Any

import torch

from torchlopt.experiments import run
from torchlopt.experiments.errors import RunError
from torchlopt.experiments.results import FILE_NAME, Result, digest

# What every run would otherwise import anew. joblib's workers also need joblib known in their children.
_PRELOADED = [__name__, "torch._dynamo", "sklearn.datasets", "joblib", "pytorch_optimizer"]


def run_once(result: Result, sweep: Path) -> None:
    """Run and record `result`, unless it has finished or diverged before. A crash is recorded, then raised."""
    name = f"lr={result.config['optimizer'].get('lr')},seed={result.config['seed']}"
    folder = (
        _home(result, sweep) / f"{_safe(name)},{digest([result.problem, result.trial, result.task, result.optimizer])}"
    )
    label, path = f"{result.task} {result.optimizer} {name}", folder / FILE_NAME
    if path.exists() and _loaded(path).status != "crashed":
        return
    for stale in [path, *folder.glob("events.out.tfevents.*")]:
        stale.unlink(missing_ok=True)
    context: Any = multiprocessing.get_context("forkserver" if _can_fork() else "spawn")
    context.set_forkserver_preload(_PRELOADED)
    process = context.Process(target=_run_and_record, args=(result, folder, torch.get_num_threads()))
    process.start()
    process.join()
    if not path.exists():
        result.error = f"The process died with the exit code {process.exitcode}. A code of -9 often means no memory."
        result.save(folder)
    result = _loaded(path)
    print(f"{label}: {outcome(result)}", flush=True)
    if result.status == "crashed":
        raise RunError(f"Not every run ended. {label} {outcome(result)}")


def best_rate(result: Result, sweep: Path) -> dict[str, Any]:
    """The `lr` with the lowest final training loss, among the first seed's runs that differ in nothing else."""

    def rest(run: Result) -> tuple[Any, ...]:
        return run.task, run.optimizer, run.problem, digest(run.config["optimizer"] | {"lr": None})

    runs = [
        run for run in map(_loaded, sorted(_home(result, sweep).glob(f"*/{FILE_NAME}"))) if rest(run) == rest(result)
    ]
    if not runs:
        raise RunError(
            f"lr_factor=best found no run of {result.optimizer} on {result.task} in {sweep}. "
            "First sweep lr_factor with the same out=."
        )
    seeds = [run.config["seed"] for run in runs]
    tuning_seed = max(sorted(set(seeds)), key=seeds.count)
    best = min((run for run in runs if run.config["seed"] == tuning_seed), key=lambda run: run.train_loss)
    return {key: value for key, value in best.config["optimizer"].items() if key == "lr"}


def outcome(result: Result) -> str:
    """How a run ended, in one line."""
    if result.status != "finished":
        return "diverged. Lower optimizer.lr." if result.status == "diverged" else f"crashed: {result.error}"
    valid = f", validation loss {result.valid_loss:.4g}" if result.valid_loss < float("inf") else ""
    return f"training loss {result.train_loss:.4g}{valid}, {result.curve[-1][1]:.3g} seconds"


def _run_and_record(result: Result, folder: Path, threads: int) -> None:
    torch.set_num_threads(threads)
    # Tiny values late in a run would otherwise slow some optimizers down several times.
    torch.set_flush_denormal(True)
    try:
        run.train(result, folder)
    except Exception as error:
        result.status, result.error = "crashed", (str(error) if isinstance(error, RunError) else repr(error))[:2000]
        result.save(folder)
        (folder / "traceback.txt").write_text(traceback.format_exc(), "utf-8")


def _can_fork() -> bool:
    return "forkserver" in multiprocessing.get_all_start_methods()


def _home(result: Result, sweep: Path) -> Path:
    return sweep / _safe(result.task) / _safe(result.optimizer)


def _safe(name: str) -> str:
    return re.sub(r"^\.|[^\w=,.-]", "_", name, flags=re.ASCII)[:80]


def _loaded(path: Path) -> Result:
    try:
        return Result.load(path)
    except ValueError as error:
        raise RunError(str(error)) from None
