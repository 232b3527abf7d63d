"""The adapter for Lightning's `Trainer`."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from torchlopt._precision import unscale, widen
from torchlopt.hosts import _averaged, _check_coverage, _helms, _innermost, _planners, observe_loss, step_sizes


class LossCallback(Callback):
    """Hands the optimizer the mean loss of each window, and `Helm` or `KFAC` the steps and epochs to come.

    Lightning itself gives only the last micro-batch's loss divided by k, and under a GradScaler none.

    It logs Helm's step sizes. If Helm keeps an average, validation and checkpoints use that, and `fit` leaves it in the
    model.
    """

    def __init__(self) -> None:
        self._losses: list[Tensor] = []
        self._paces: dict[Any, _Pace] = {}
        self._batch_began_at: float | None = None
        self._logged_at = 0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning's CLI gives Helm bare parameters, and an average needs the model's BatchNorm layers."""
        _check_coverage(trainer.optimizers, pl_module)
        for helm in _helms(trainer.optimizers) if len(trainer.optimizers) == 1 else ():
            if helm._average is not None and helm._whole_model() is None and not helm.state:
                helm._watch(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A checkpoint has been loaded by now. A run with no known end stays open."""
        planners: list[Any] = [optimizer for optimizer in trainer.optimizers if _planners([optimizer])]
        if any(helm._average is not None for helm in _helms(planners)):
            # No hook runs before a checkpoint's weights are gathered.
            vars(trainer)["save_checkpoint"] = functools.partial(_save_with_average, trainer)
        self._logged_at = trainer.global_step
        self._paces = {}
        if epochs := _epochs(trainer):
            for each in _planners(planners):
                each._follow_epochs(epochs)
        if not pl_module.automatic_optimization:
            self._paces = {each: _Pace(_innermost(each)._steps_taken()) for each in planners}
            # Where a resumed run stands is known once a batch has ended.
            self._batch_began_at = None if trainer.global_step else 0.0
        elif planners and 0 < (total := trainer.estimated_stepping_batches) < math.inf:
            planners[0]._follow_trainer(int(total), trainer.global_step)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        """Undo Lightning's scaling, and hand over the mean so far."""
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._losses.append(unscale(widen(loss.detach()), scaler) * trainer.accumulate_grad_batches)
        for optimizer in trainer.optimizers:
            observe_loss(optimizer, sum(self._losses) / len(self._losses))

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        """Start the next window."""
        self._losses.clear()
        if (pace := self._paces.get(optimizer)) is not None:
            pace.count_step(self._batch_began_at)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *outputs_batch_and_index: Any) -> None:
        """Log. Under manual optimization, only the steps so far tell how often each optimizer steps."""
        self._log_step_sizes(trainer)
        if not self._paces:
            return
        self._batch_began_at = now = _progress(trainer, outputs_batch_and_index[-1] + 1)
        for optimizer, pace in self._paces.items():
            if (total := pace.revised_total(now)) is not None:
                optimizer._follow_trainer(total, pace.done)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Validate the average."""
        _hold_average(trainer, True)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *batch_and_index: Any) -> None:
        """Go on from the model's own weights."""
        _hold_average(trainer, False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The average is the result."""
        _hold_average(trainer, True)
        vars(trainer).pop("save_checkpoint", None)

    def _log_step_sizes(self, trainer: Any) -> None:
        step, period = trainer.global_step, trainer.log_every_n_steps
        if not (trainer.loggers and period) or step // period == self._logged_at // period:
            return
        self._logged_at = step
        for number, optimizer in enumerate(trainer.optimizers):
            suffix = f"/optimizer_{number}" if len(trainer.optimizers) > 1 else ""
            sizes = {name + suffix: size for name, size in step_sizes(optimizer).items()}
            for logger in trainer.loggers if sizes else ():
                logger.log_metrics(sizes, step - 1)


def _hold_average(trainer: Trainer, wanted: bool) -> None:
    for helm in _helms(trainer.optimizers):
        helm._hold_average(wanted)


def _save_with_average(trainer: Trainer, *arguments: Any, **keywords: Any) -> None:
    with _averaged(trainer.optimizers):
        type(trainer).save_checkpoint(trainer, *arguments, **keywords)


@dataclass
class _Pace:
    """One optimizer's steps against the run's progress. It may begin late, or rest for some batches."""

    done: int
    began: tuple[int, float] | None = None
    has_stepped: bool = False
    total: int = 0

    def count_step(self, progress: float | None) -> None:
        if self.began is None and progress is not None:
            self.began = self.done, progress
        self.done, self.has_stepped = self.done + 1, True

    def revised_total(self, progress: float) -> int | None:
        """Its steps in the whole run, if that estimate has changed by more than 2% of those that remain."""
        has_stepped, self.has_stepped = self.has_stepped, False
        if self.began is None or progress <= self.began[1] or not has_stepped:
            return None
        remaining = math.ceil((self.done - self.began[0]) * (1 - progress) / (progress - self.began[1]) - 1e-6)
        if remaining < 1 or abs(self.done + remaining - self.total) <= 0.02 * remaining:
            return None
        self.total = self.done + remaining
        return self.total


def _epochs(trainer: Trainer) -> float | None:
    """The passes over all the data, if they are known. Lightning's own epochs may be cut short."""
    batches, limit = trainer.num_training_batches, trainer.limit_train_batches
    if not 0 < batches < math.inf or (isinstance(limit, int) and limit <= batches):
        return None
    by_steps = trainer.max_steps / len(trainer.optimizers) / math.ceil(batches / trainer.accumulate_grad_batches)
    planned = [each for each in (trainer.max_epochs or 0, by_steps) if each > 0]
    return min(planned) * (limit if isinstance(limit, float) else 1) if planned else None


def _progress(trainer: Trainer, batches_in_epoch: int) -> float:
    """The share of the run that is done, or 0 if it has no end. `max_steps` counts the steps of all optimizers."""
    epochs, batches = trainer.max_epochs or -1, trainer.num_training_batches
    by_epochs = (trainer.current_epoch + batches_in_epoch / batches) / epochs if 0 < batches < math.inf else 0
    return max(by_epochs, trainer.global_step / trainer.max_steps if trainer.max_steps > 0 else 0, 0)
