"""`torchlopt train`: one task with one optimizer, or with -m a sweep of such runs."""

import copy
import os
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from torchlopt._checks import check_count, check_finite, check_positive
from torchlopt.experiments import inputs, jobs, run, tuning
from torchlopt.experiments.criteria import LOSS, TRAINING_LOSS, Criterion, check_metric
from torchlopt.experiments.errors import RunError
from torchlopt.experiments.launch import autocast_dtype, check_folder_is_fixed, launch, setting_up, values_of, without
from torchlopt.experiments.results import RATES, TUNABLE, Result, tuned_keys


def main() -> None:
    """Run the command."""
    launch(_job, "train")


def _job(config: DictConfig, folder: Path) -> None:
    hydra = HydraConfig.get()
    with setting_up():
        result, factor = _planned(config, hydra.runtime.choices, hydra.overrides.task)
        criterion, is_sweep = Criterion.parse(config.rank_by), hydra.mode is RunMode.MULTIRUN
        if is_sweep and "ranks" in result.config:
            raise ValueError("A sweep's runs have one process each. Start it without torchrun.")
        if "ranks" in result.config:
            check_folder_is_fixed()
        keys = tuned_keys(result.config["optimizer"])
        has_fixed_rate = is_sweep and "lr" not in keys and config.optimizer.get("tune", True) is not True
        if factor not in ("best", "extend", 1) and not has_fixed_rate:
            check_positive("lr_factor", factor)
            check_positive("optimizer.lr, which lr_factor multiplies,", lr := result.config["optimizer"].get("lr"))
            result = _with(result, {"lr": float(f"{factor * lr:.12g}")})
    if not is_sweep:
        if factor == "extend":
            raise RunError("lr_factor=extend widens a sweep's grid. Add -m, or use torchlopt sweep.")
        if factor == "best":
            result = _with(result, tuning.best_settings(result, jobs.trials_in(folder, result), criterion))
        if run.train(result, folder):
            print(
                jobs.outcome(result), *(f"Warning: {each}" for each in result.warnings), f"Saved in {folder}", sep="\n"
            )
    elif not keys or factor not in ("best", "extend"):
        jobs.run_once(result, folder)
    elif factor == "extend":
        _extend(result, folder, criterion, config.max_extensions)
    else:
        trials = jobs.trials_in(folder, result)
        for each in (criterion, criterion.twin):
            jobs.run_once(_with(result, tuning.best_settings(result, trials, each)), folder)


def _extend(result: Result, sweep: Path, criterion: Criterion, most: int) -> None:
    """Search on from the first grid. A run that the search asked for says so, and is no part of that grid."""

    def run_trial(key: str, settings: dict[str, Any]) -> Result:
        (trial := _with(result, settings)).config["extends"] = key
        return jobs.run_once(trial, sweep)

    grid = [run for run in jobs.trials_in(sweep, result) if "extends" not in run.config]
    tuning.search(result, grid, criterion, most, run_trial)


def _with(result: Result, settings: dict[str, Any]) -> Result:
    changed = copy.deepcopy(result)
    changed.config["optimizer"] |= settings
    return changed


def _planned(config: DictConfig, choices: Any, overrides: list[str]) -> tuple[Result, Any]:
    """The run, before it has a result, and its `lr_factor`."""
    for key in ("valid_batches", "valid_points", "accumulate"):
        check_count(key, config[key])
    check_count("max_extensions", config.max_extensions, minimum=0)
    if config.checkpoint_every is not None:
        check_count("checkpoint_every", config.checkpoint_every)
    if config.target is not None:
        check_finite("target", config.target)
    if config.clip is not None:
        check_positive("clip", config.clip)
    autocast_dtype(config.autocast)
    without(config.task, "benchmark"), without(config.optimizer, "schedule")
    values = values_of(config)
    if isinstance(tune := values["optimizer"].get("tune"), list):
        if unknown := [key for key in tune if key not in TUNABLE]:
            raise ValueError(f"A sweep cannot tune {unknown[0]!r}. Choose optimizer.tune from {list(TUNABLE)}.")
        # A value on the command line is meant, but for a rate, which is where the search starts.
        given = {override.partition("=")[0].lstrip("+") for override in overrides}
        values["optimizer"]["tune"] = [key for key in tune if key in RATES or f"optimizer.{key}" not in given]
    metrics = values["metrics"] if isinstance(values["metrics"], list) else [values["metrics"]]
    wanted = {*map(check_metric, metrics), Criterion.parse(config.rank_by).metric}
    values["metrics"] = sorted(wanted - {LOSS, TRAINING_LOSS})
    if (ranks := int(os.environ.get("WORLD_SIZE", 1))) > 1:
        values["ranks"] = ranks
    name = choices.get("optimizer") if config.name is None else config.name
    result = Result(str(choices.get("task") or "task"), str(name or "optimizer"), values)
    result.inputs = inputs.checksums([values["task"], values["optimizer"], inputs.modules_of(values["metrics"])])
    return result, values.pop("lr_factor")
