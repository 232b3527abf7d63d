"""`torchlopt train`: one task with one optimizer, or with -m a sweep of such runs."""

from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from torchlopt._checks import check_count, check_finite, check_positive
from torchlopt.experiments import inputs, jobs, run
from torchlopt.experiments.launch import launch, setting_up, without
from torchlopt.experiments.results import Result


def main() -> None:
    """Run the command."""
    launch(_job, "train")


def _job(config: DictConfig, folder: Path) -> None:
    hydra = HydraConfig.get()
    with setting_up():
        result = _planned(config, hydra.runtime.choices, folder)
    if hydra.mode is RunMode.MULTIRUN:
        jobs.run_once(result, folder)
    else:
        run.train(result, folder)
        print(f"{jobs.outcome(result)}\nSaved in {folder}")


def _planned(config: DictConfig, choices: Any, folder: Path) -> Result:
    """The run, before it has a result."""
    check_count("valid_batches", config.valid_batches)
    if config.target is not None:
        check_finite("target", config.target)
    without(config.task, "benchmark"), without(config.optimizer, "schedule")
    values: Any = OmegaConf.to_container(config, resolve=True)
    name = choices.get("optimizer") if config.name is None else config.name
    result = Result(str(choices.get("task") or "task"), str(name or "optimizer"), values)
    result.inputs = inputs.checksums([values["task"], values["optimizer"]])
    if (factor := values.pop("lr_factor")) == "best":
        values["optimizer"] |= jobs.best_rate(result, folder)
    elif factor != 1:
        check_positive("lr_factor", factor)
        check_positive("optimizer.lr, which lr_factor multiplies,", values["optimizer"].get("lr"))
        values["optimizer"]["lr"] = float(f"{factor * values['optimizer']['lr']:.12g}")
    return result
