"""The adapter for Lightning's `Trainer`."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from torchlopt._precision import widen
from torchlopt.hosts import observe_loss


class LossCallback(Callback):
    """Hands the optimizer the mean loss of each accumulation window.

    Lightning itself gives only the last micro-batch's loss divided by k, and under a GradScaler none.
    """

    def __init__(self) -> None:
        self._losses: list[Tensor] = []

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
