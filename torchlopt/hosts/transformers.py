"""The adapter for Hugging Face's `Trainer`."""

from typing import Any

from torch import Tensor
from transformers import Trainer

from torchlopt.hosts import observe_loss


class LossTrainer(Trainer):
    """A `Trainer` that hands the optimizer the mean loss of each accumulation window.

    For another trainer, inherit from both: `class Mine(LossTrainer, Seq2SeqTrainer)`.
    """

    _window_loss: Tensor | float = 0.0

    def training_step(self, *arguments: Any, **keywords: Any) -> Tensor:
        """As the base class's. What it returns adds up to the window's mean."""
        loss = super().training_step(*arguments, **keywords)
        self._window_loss = self._window_loss + loss.detach().float()
        if self.accelerator.sync_gradients:
            observe_loss(self.optimizer, self._window_loss)
            self._window_loss = 0.0
        return loss
