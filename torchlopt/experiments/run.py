"""One training run, from its config to its files."""

import json
import math
import statistics
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from omegaconf import DictConfig, OmegaConf
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from torchlopt._files import write_atomically
from torchlopt._random import stream
from torchlopt.experiments.folders import event_log, locked, set_earlier_run_aside
from torchlopt.experiments.launch import build_task, choose_device, record_config, setting_up
from torchlopt.experiments.loop import Training
from torchlopt.experiments.optimizers import build_optimizer, build_schedule
from torchlopt.experiments.results import Result, environment
from torchlopt.tasks import ModuleTask

CURVE_POINTS = 25


def train(result: Result, folder: Path, is_locked: bool = False) -> None:
    """Run `result.config`, and complete and save `result`. The folder is touched only once the set-up has worked."""
    config = OmegaConf.create(result.config)
    with setting_up():
        device, task = choose_device(config.device), build_task(config.task, config.seed)
        if not isinstance(task, ModuleTask):
            raise TypeError(f"task must build a torchlopt.tasks.ModuleTask, got {type(task).__name__}.")
        module = task.make_module(stream(config.seed, "module")).to(device)
        task.check_fit(module)
        optimizer = build_optimizer(config.optimizer, task, module)
        training = Training(task, module, optimizer, build_schedule(config.optimizer, config.steps), config.seed)
    result.environment = environment(device, optimizer)
    with nullcontext() if is_locked else locked(folder):
        set_earlier_run_aside(folder)
        record_config(config, folder)
        _train_and_save(training, config, result, folder)


def _train_and_save(training: Training, config: DictConfig, result: Result, folder: Path) -> None:
    with event_log(folder) as writer:
        losses = _losses(training, config, result, writer)
        final = training.final_losses(config.valid_batches) if math.isfinite(sum(losses)) else {"train_loss": math.nan}
        result.status = "finished" if math.isfinite(sum(final.values())) else "diverged"
        if result.status == "finished":
            vars(result).update(final)
            if "valid_loss" in final:
                writer.add_scalar("valid/loss", final["valid_loss"], config.steps)
    write_atomically(folder / "losses.json", json.dumps([x if math.isfinite(x) else None for x in losses]).encode())
    result.save(folder)


def _losses(training: Training, config: DictConfig, result: Result, writer: SummaryWriter) -> list[float]:
    """Train to the end, or until the loss is not finite, and fill the result's curve."""
    steps, log_every = config.steps, config.log_every
    marks = {math.ceil(steps * point / CURVE_POINTS) for point in range(1, CURVE_POINTS + 1)}
    logs = {*range(log_every, steps, log_every), steps}
    # One thread's CPU time is its wall clock on an idle core, and runs side by side do not bill each other.
    clock = time.thread_time if training.device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
    losses, seconds, marked, logged = list[float](), 0.0, 0, 0
    with tqdm(total=steps, desc=training.task.name, disable=not config.progress) as bar:
        for stop in sorted(marks | logs):
            start = clock()
            losses += (recent := training.advance(stop - len(losses)))
            seconds += clock() - start
            if not math.isfinite(sum(recent)):
                break
            if stop in marks:
                result.curve.append([stop, seconds, statistics.fmean(losses[marked:])])
                marked = stop
            if stop in logs:
                writer.add_scalar("train/loss", mean := statistics.fmean(losses[logged:]), stop)
                bar.set_postfix(loss=f"{mean:.4f}", refresh=False)
                bar.update(stop - logged)
                logged = stop
    return losses
