"""The adapter for Hugging Face's `Trainer`."""

import warnings
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer, TrainerCallback

from torchlopt.hosts import _unwrapped, observe_loss
from torchlopt.learned.helm_optimizer import Helm
from torchlopt.learned.layout import marked_groups

# The default, and what one picks to have no schedule.
_PLAIN_SCHEDULES = ("linear", "constant")


class LossTrainer(Trainer):
    """A `Trainer` that hands the optimizer the mean loss of each accumulation window.

    A `Helm` is told the run's length, and gets no schedule but a scheduler that you pass.
    For another trainer, inherit from both: `class Mine(LossTrainer, Seq2SeqTrainer)`.
    """

    _window_loss: Tensor | float = 0.0

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        """A `Helm` from `optimizer_cls_and_kwargs` is shown the model, and chooses its decay unless one is set."""
        kind, keywords = self.optimizer_cls_and_kwargs or (None, {})
        if self.optimizer is None and isinstance(kind, type) and issubclass(kind, Helm) and "params" not in keywords:
            self.optimizer = kind(self._groups(self.model if model is None else model, keywords), **keywords)
        return super().create_optimizer(*[] if model is None else [model])

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """As the base class's, for all but a `Helm`."""
        optimizer = optimizer or self.optimizer
        if self.lr_scheduler is None and isinstance(_unwrapped(optimizer), Helm):
            if self.args.lr_scheduler_type not in _PLAIN_SCHEDULES or self.args.get_warmup_steps(num_training_steps):
                warnings.warn(
                    "Helm warms up and decays by itself, so lr_scheduler_type and the warm-up are not used. Leave them "
                    "out, or pass a scheduler in optimizers= to have it multiply Helm's steps.",
                    stacklevel=2,
                )
            self.lr_scheduler, self._created_lr_scheduler = LambdaLR(optimizer, lambda _: 1.0), True
            self.remove_callback(_TellsLength)
            self.add_callback(_TellsLength)
        return super().create_scheduler(num_training_steps, optimizer)

    def training_step(self, *arguments: Any, **keywords: Any) -> Tensor:
        """As the base class's. What it returns adds up to the window's mean."""
        loss = super().training_step(*arguments, **keywords)
        self._window_loss = self._window_loss + loss.detach().float()
        if self.accelerator.sync_gradients:
            observe_loss(self.optimizer, self._window_loss)
            self._window_loss = 0.0
        return loss

    def _groups(self, model: Any, keywords: dict[str, Any]) -> list[dict[str, Any]]:
        groups = marked_groups(model, Helm._more_marks)
        if not (decay := keywords.get("weight_decay", self.args.weight_decay or None)):
            return groups
        decayed = set(self.get_decay_parameter_names(model))
        return [
            group | {"params": params, "weight_decay": decay * is_decayed}
            for group in groups
            for is_decayed in (True, False)
            if (params := [pair for pair in group["params"] if (pair[0] in decayed) == is_decayed])
        ]


class _TellsLength(TrainerCallback):
    def on_train_begin(self, args: Any, state: Any, control: Any, **keywords: Any) -> None:
        # A checkpoint has been loaded by now.
        _unwrapped(keywords["optimizer"])._follow_trainer(state.max_steps, state.global_step)
