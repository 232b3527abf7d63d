"""One training run, from its config to its files."""

import hashlib
import json
import math
import statistics
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from torchlopt._files import write_atomically
from torchlopt._random import stream
from torchlopt._tree import tree_leaves
from torchlopt.experiments import parallel, train_checkpoint
from torchlopt.experiments.batches import epochs_in
from torchlopt.experiments.criteria import LOSS
from torchlopt.experiments.folders import event_log, locked, set_earlier_run_aside
from torchlopt.experiments.launch import autocast_dtype, build_task, choose_device, record_config, setting_up
from torchlopt.experiments.loop import Training
from torchlopt.experiments.optimizers import build_optimizer, build_schedule
from torchlopt.experiments.results import Result, environment
from torchlopt.experiments.validation import Validator
from torchlopt.learned.helm.length import PlansRun
from torchlopt.learned.helm.optimizer import Helm
from torchlopt.tasks import ModuleTask

CURVE_POINTS = 25
# Keys that do not steer the run, and so may change when it resumes.
_FREE_KEYS = ("out", "device", "threads", "progress", "log_every", "checkpoint_every", "compile", "name", "target")


def train(result: Result, folder: Path, is_locked: bool = False) -> bool:
    """Run `result.config`, and complete and save `result`. Gives whether this is the rank that writes.

    The folder is touched only once the set-up has worked.
    """
    config = OmegaConf.create(result.config)
    with ExitStack() as stack:
        with setting_up():
            device = choose_device(config.device)
            is_main = stack.enter_context(parallel.process_group(device))
            run = _Run(config, result, folder, device)
            if is_main and not is_locked:
                stack.enter_context(locked(folder))
            run.resume()
        if is_main:
            if not run.losses:
                set_earlier_run_aside(folder)
            record_config(config, folder)
            run.writer = stack.enter_context(event_log(folder, purge_step=len(run.losses) + 1 if run.losses else None))
        run.train(is_shown=config.progress and is_main)
        if is_main:
            losses = [loss if math.isfinite(loss) else None for loss in run.losses]
            write_atomically(folder / "losses.json", json.dumps(losses).encode())
            assert run.writer is not None
            run.writer.flush()
            result.save(folder)
    return is_main


class _Run:
    def __init__(self, config: DictConfig, result: Result, folder: Path, device: torch.device) -> None:
        self._config, self._result, self._folder = config, result, folder
        task = build_task(config.task, config.seed)
        if not isinstance(task, ModuleTask):
            raise TypeError(f"task must build a torchlopt.tasks.ModuleTask, got {type(task).__name__}.")
        model = task.make_module(stream(config.seed, "module")).to(device)
        task.check_fit(model)
        module = parallel.distribute(model, config.parallel)
        optimizer = self._optimizer = build_optimizer(config.optimizer, task, module)
        has_an_end = config.optimizer.get("num_steps") or config.optimizer.get("schedule", "constant") != "constant"
        if isinstance(optimizer, PlansRun) and optimizer._plans_run() and has_an_end:
            batches = config.steps * config.accumulate * parallel.rank_and_size()[1]
            optimizer._follow_epochs(epochs_in(task.datasets.train, batches))
        if config.compile:
            model.compile()
        options: dict[str, Any] = {"autocast": autocast_dtype(config.autocast), "accumulate": config.accumulate}
        options |= {"shuffle": config.shuffle, "clip": config.clip}
        schedule = build_schedule(config.optimizer, config.steps)
        self._training = Training(task, module, optimizer, schedule, config.seed, **options)
        self._validator = Validator(task, model, config.valid_batches, list(config.metrics), distinct=config.shuffle)
        if config.metrics:
            with torch.no_grad():
                model.eval()
                self._validator.check_metrics()
                parallel.reshard(model.train())
        self._identity = {key: value for key, value in result.config.items() if key not in _FREE_KEYS}
        self._identity["inputs"] = {name: found for name, found in result.inputs.items() if not name.endswith(".py")}
        result.environment, result.data = environment(device, optimizer), _fingerprint(task)
        self.losses, self._seconds = list[float](), 0.0
        self.writer: SummaryWriter | None = None

    def resume(self) -> None:
        if (saved := train_checkpoint.load(self._folder, self._identity, self._training.model)) is not None:
            self._training.load_state_dict(saved["training"])
            self.losses, self._seconds = saved["losses"].tolist(), saved["seconds"]
            self._result.curve, self._result.validation = saved["curve"], saved["validation"]
            self._validator.faults = saved["faults"]
        parallel.check_same_step(len(self.losses))

    def train(self, is_shown: bool) -> None:
        """To the end, or until the loss is not finite."""
        config, result, losses = self._config, self._result, self.losses
        steps, done, device = config.steps, len(losses), self._training.device
        marks, checks = (_evenly(steps, count) for count in (CURVE_POINTS, config.valid_points))
        logs, saves = (
            {*range(each, steps, each), steps} if each else set()
            for each in (config.log_every, config.checkpoint_every)
        )
        # One thread's CPU time is its wall clock on an idle core, and runs side by side do not bill each other.
        is_alone = device.type == "cpu" and torch.get_num_threads() == 1 and parallel.rank_and_size()[1] == 1
        clock, logged = time.thread_time if is_alone else time.perf_counter, done - done % config.log_every
        result.status = "diverged"
        with tqdm(total=steps, initial=logged, desc=self._training.task.name, disable=not is_shown) as bar:
            for stop in sorted(step for step in marks | logs | checks | saves if step > done):
                start = clock()
                losses += (recent := self._training.advance(stop - len(losses)))
                self._seconds += clock() - start
                if not math.isfinite(sum(recent)):
                    return
                if stop in marks:
                    marked = int(result.curve[-1][0]) if result.curve else 0
                    result.curve.append([stop, self._seconds, statistics.fmean(losses[marked:])])
                if stop in logs:
                    self._log("train/loss", mean := statistics.fmean(losses[logged:]))
                    self._log_choices()
                    bar.set_postfix(loss=f"{mean:.4f}", refresh=False)
                    bar.update(stop - logged)
                    logged = stop
                if stop in checks and stop < steps:
                    with self._training.evaluating():
                        self._validate()
                if stop in saves:
                    self._save()
        with self._training.evaluating():
            final = {"train_loss": self._validator.training_loss(), **self._validate()}
        result.warnings = list(self._validator.faults.values())
        if math.isfinite(final["train_loss"] + final.get(LOSS, 0)):
            result.status, result.train_loss = "finished", final["train_loss"]
            result.valid_loss = final.get(LOSS, math.inf)

    def _validate(self) -> dict[str, float]:
        for name, value in (scores := self._validator.scores()).items():
            if math.isfinite(value):
                self._result.validation.setdefault(name, []).append([len(self.losses), self._seconds, value])
                self._log("valid/loss" if name == LOSS else f"valid/{name.rpartition(':')[2]}", value)
        return scores

    def _log(self, tag: str, value: float) -> None:
        if self.writer is not None:
            self.writer.add_scalar(tag, value, len(self.losses))

    def _log_choices(self) -> None:
        if self.writer is not None and isinstance(self._optimizer, Helm):
            for name, choices in self._optimizer.stats.items():
                for choice, value in choices.items():
                    self._log(f"{choice}/{name}", value)

    def _save(self) -> None:
        state: dict[str, Any] = {"training": self._training.state_dict(), "faults": self._validator.faults}
        state |= {"losses": torch.tensor(self.losses, dtype=torch.float64), "seconds": self._seconds}
        state |= {"curve": self._result.curve, "validation": self._result.validation}
        if self.writer is not None:
            self.writer.flush()
        with setting_up():
            train_checkpoint.save(self._folder, len(self.losses), state, self._identity)


def _evenly(steps: int, count: int) -> set[int]:
    return {math.ceil(steps * point / count) for point in range(1, count + 1)}


def _fingerprint(task: ModuleTask) -> str:
    """Of one batch's integers, such as tokens and labels, since no machine rounds those otherwise."""
    leaves = [leaf.cpu() for leaf in tree_leaves(task.datasets.train(stream("fingerprint")))]
    return hashlib.sha256(
        repr([leaf.tolist() for leaf in leaves if not leaf.is_floating_point()]).encode()
    ).hexdigest()[:12]
