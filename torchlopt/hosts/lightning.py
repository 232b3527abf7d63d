"""The adapter for Lightning's `Trainer`."""

import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from torchlopt._precision import widen
from torchlopt.hosts import observe_loss
from torchlopt.learned.helm_optimizer import Helm


class LossCallback(Callback):
    """Hands the optimizer the mean loss of each accumulation window, and a `Helm` the number of steps to come.

    Lightning itself gives only the last micro-batch's loss divided by k, and under a GradScaler none.
    """

    def __init__(self) -> None:
        self._losses: list[Tensor] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A checkpoint has been loaded by now. A run with no known end stays open."""
        helms = [optimizer for optimizer in trainer.optimizers if isinstance(optimizer, Helm)]
        if helms and 0 < (total := trainer.estimated_stepping_batches) < math.inf:
            for helm in helms:
                # Lightning counts the steps of all optimizers together.
                helm._follow_trainer(int(total), trainer.global_step // len(trainer.optimizers))

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        """Undo Lightning's scaling, and hand over the mean so far."""
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        factor = trainer.accumulate_grad_batches / (1 if scaler is None else scaler.get_scale())
        self._losses.append(widen(loss.detach()) * factor)
        for optimizer in trainer.optimizers:
            observe_loss(optimizer, sum(self._losses) / len(self._losses))

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        """Start the next window."""
        self._losses.clear()
