"""The adapter for Hugging Face's `Trainer`, and for the trainers that are built on it."""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import has_length
from transformers.training_args import OptimizerNames
from transformers.utils import is_sagemaker_mp_enabled

from torchlopt.hosts import (
    _averaged,
    _check_coverage,
    _helms,
    _innermost,
    _planners,
    _unwrapped,
    observe_loss,
    step_sizes,
)
from torchlopt.kfac.optimizer import KFAC
from torchlopt.learned.helm.optimizer import Helm
from torchlopt.learned.layout import marked_groups
from torchlopt.optim.adamw_settings import LEAST_MULTIPLIER

__all__ = ["LossTrainer", "use_helm"]

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)

# The default, and what one picks to have no schedule.
_PLAIN_SCHEDULES = ("linear", "constant")
_CONSTANT_SCHEDULES = ("constant", "constant_with_warmup")
# A default rate below this, such as DPO's and GRPO's 1e-6, is there to keep the model near its reference.
_LEAST_IDLE_DEFAULT = 1e-5
_OUTSIDE_FILE = "parameters_outside_the_model.safetensors"


def use_helm(trainer: AnyTrainer, **helm_arguments: Any) -> AnyTrainer:
    """Have `trainer` train with `Helm`. Call it before `train()`.

    Helm is built where the trainer would build its own optimizer, over the same parameters. From here on the trainer
    is also a `LossTrainer`. It is changed in place, and returned.

    Args:
        trainer: Any `transformers.Trainer`, such as TRL's or sentence-transformers'.
        **helm_arguments: For `Helm`. With `average=True`, validation and saved models use the average.

    Raises:
        ValueError: Helm cannot serve this trainer, as under DeepSpeed. The trainer is left as it was.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"use_helm needs a transformers.Trainer, got {type(trainer).__name__}. Elsewhere, build torchlopt.Helm."
        )
    _check_backend(trainer)
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        raise ValueError(
            "This trainer has an optimizer already. Call use_helm before train(), and give the trainer neither "
            "optimizers= nor optimizer_cls_and_kwargs=."
        )
    # So that a wrong argument fails here, and not after the data has been prepared.
    Helm([torch.zeros(1, requires_grad=True)], **helm_arguments)
    if not isinstance(trainer, LossTrainer):
        kind = type(trainer)
        trainer.__class__ = LossTrainer if kind is Trainer else type(kind.__name__, (LossTrainer, kind), {})
    vars(trainer).update(_helm_arguments=helm_arguments)
    return trainer


class LossTrainer(Trainer):
    """A `Trainer` that hands the optimizer the mean loss of each accumulation window.

    A `Helm` is told the run's length and epochs, and its step sizes are logged. A `learning_rate` that you set and its
    schedule limit Helm's steps. For another trainer, inherit from both: `class Mine(LossTrainer, Seq2SeqTrainer)`.
    """

    _window_loss: Tensor | float = 0.0
    _helm_arguments: dict[str, Any] | None = None

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        """As the base class's. If Helm keeps an average, the model is left with that."""
        if self._helm_arguments is not None:
            _check_backend(self)
        output = super().train(*arguments, **keywords)
        self._hold_average(True)
        return output

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        """`Helm` and `KFAC` get the `learning_rate` and, if they are built here, the `weight_decay` that you set."""
        whole: Any = self.model if model is None else model
        kind, keywords = self.optimizer_cls_and_kwargs or (None, {})
        is_new = self.optimizer is None
        if is_new and isinstance(kind, type) and "params" not in keywords:
            if issubclass(kind, Helm):
                self.optimizer = helm = kind(self._groups(whole, keywords), **keywords)
                helm._watch(whole)
            elif issubclass(kind, KFAC) and keywords.get("method") != "classic":
                self.optimizer = kind(**{"model": whole, "weight_decay": self.args.weight_decay or None} | keywords)
        super().create_optimizer(*[] if model is None else [model])
        if self._helm_arguments is None:
            _check_coverage([self.optimizer], whole)
        elif is_new:
            self.optimizer = self._helm_in_place_of(self.optimizer, whole, self._helm_arguments)
        self._pass_on_rate(_innermost(self.optimizer))
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """As the base class's, but for a `Helm` that chooses its own rate."""
        optimizer = optimizer or self.optimizer
        if self.lr_scheduler is None and _planners([optimizer]):
            self.remove_callback(_TellsEpochs)
            self.add_callback(_TellsEpochs)
        if self.lr_scheduler is None and _helms([optimizer]):
            schedule, has_warmup = self.args.lr_scheduler_type, self.args.get_warmup_steps(num_training_steps) > 0
            has_adamws_rate = all(group["lr"] < LEAST_MULTIPLIER for group in optimizer.param_groups)
            if not has_adamws_rate:
                if schedule not in _PLAIN_SCHEDULES or has_warmup:
                    warnings.warn(
                        "Helm warms up and decays by itself, so without a learning_rate, lr_scheduler_type and the "
                        "warm-up are not used. Leave them out, or pass a scheduler in optimizers=.",
                        stacklevel=2,
                    )
                self.lr_scheduler, self._created_lr_scheduler = LambdaLR(optimizer, lambda _: 1.0), True
            self.remove_callback(_TellsLength)
            if not has_adamws_rate or schedule in _CONSTANT_SCHEDULES:
                self.add_callback(_TellsLength)
        return super().create_scheduler(num_training_steps, optimizer)

    def training_step(self, *arguments: Any, **keywords: Any) -> Tensor:
        """As the base class's. What it returns adds up to the window's mean."""
        # A checkpoint, or an earlier run, has left the model with the average.
        self._hold_average(False)
        loss = super().training_step(*arguments, **keywords)
        self._window_loss = self._window_loss + loss.detach().float()
        if self.accelerator.sync_gradients:
            observe_loss(self.optimizer, self._window_loss)
            self._window_loss = 0.0
        return loss

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        """As the base class's. Beside the training loss stand Helm's step sizes."""
        if "loss" in logs:
            logs.update(step_sizes(self.optimizer))
        super().log(logs, *arguments, **keywords)

    def evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        """As the base class's, on Helm's average if it keeps one."""
        with _averaged([self.optimizer]):
            return super().evaluate(*arguments, **keywords)

    def predict(self, *arguments: Any, **keywords: Any) -> Any:
        """As the base class's, on Helm's average if it keeps one."""
        with _averaged([self.optimizer]):
            return super().predict(*arguments, **keywords)

    def save_model(self, *arguments: Any, **keywords: Any) -> None:
        """As the base class's, with Helm's average if it keeps one."""
        with _averaged([self.optimizer]):
            super().save_model(*arguments, **keywords)

    # The Trainer has no public hook inside the next four, and tells no callback which checkpoint it loads.

    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        # The model's file gets the average, and the optimizer's the weights that training goes on from.
        with _averaged([self.optimizer]):
            super()._save_checkpoint(*arguments, **keywords)

    def _load_best_model(self) -> None:
        self._hold_average(True)
        super()._load_best_model()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save and (outside := self._outside_the_model()):
            tensors = {name: param.detach().contiguous() for name, param in outside.items()}
            save_file(tensors, Path(output_dir, _OUTSIDE_FILE))

    @torch.no_grad()
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None and (path := Path(checkpoint, _OUTSIDE_FILE)).exists():
            saved = load_file(path)
            for name, param in self._outside_the_model().items():
                param.copy_(saved[name])

    def _outside_the_model(self) -> dict[str, Tensor]:
        """What Helm trains and no trainer saves, such as the head of a sentence-transformers loss."""
        if self._helm_arguments is None or self.is_fsdp_enabled:
            return {}
        whole: Any = self.model
        inside, groups = set(whole.parameters()), _innermost(self.optimizer).param_groups
        named = (pair for group in groups for pair in zip(group["param_names"], group["params"], strict=True))
        return {name: param for name, param in named if param not in inside}

    def _hold_average(self, wanted: bool) -> None:
        for helm in _helms([self.optimizer]):
            helm._hold_average(wanted)

    def _is_a_limit(self, rate: float) -> bool:
        """The trainer's default says nothing."""
        return rate < LEAST_MULTIPLIER and (rate != type(self.args).learning_rate or rate < _LEAST_IDLE_DEFAULT)

    def _pass_on_rate(self, optimizer: Any) -> None:
        """To the groups that have no rate and no scheduler of their own."""
        rate, own_default = self.args.learning_rate, getattr(optimizer, "_rate_without_limit", lambda: None)()
        if own_default is not None and self._is_a_limit(rate) and "lr" not in (self._helm_arguments or ()):
            for group in optimizer.param_groups:
                if group["lr"] == own_default and "initial_lr" not in group:
                    group["lr"] = rate

    def _groups(self, model: Any, keywords: dict[str, Any]) -> list[dict[str, Any]]:
        groups = marked_groups(model, with_roles=True)
        if not (decay := keywords.get("weight_decay", self.args.weight_decay or None)):
            return groups
        decayed = set(self.get_decay_parameter_names(model))
        return [
            group | {"params": params, "weight_decay": decay * is_decayed}
            for group in groups
            for is_decayed in (True, False)
            if (params := [pair for pair in group["params"] if (pair[0] in decayed) == is_decayed])
        ]

    def _helm_in_place_of(self, own: Any, model: nn.Module, keywords: dict[str, Any]) -> Helm:
        """Over the parameters of the trainer's `own` optimizer, with the rates and decays that it gave some of them."""
        sources = {param: group for group in own.param_groups for param in group["params"] if param.requires_grad}
        everything = self._with_other_trained_modules(model, sources)
        has_decays = "weight_decay" not in keywords and any(group.get("weight_decay") for group in own.param_groups)
        groups: dict[tuple[Any, ...], dict[str, Any]] = {}
        for marked in self._groups(everything, {"weight_decay": keywords.get("weight_decay")}):
            for name, param in marked.pop("params"):
                if (source := sources.get(param)) is None:
                    continue
                settings = marked | ({"weight_decay": source["weight_decay"]} if has_decays else {})
                if (rate := source.get("lr")) not in (None, self.args.learning_rate) and rate < LEAST_MULTIPLIER:
                    settings["lr"] = rate
                group = groups.setdefault(tuple(settings.items()), settings | {"params": []})
                group["params"].append((name.removeprefix("model."), param))
        helm = Helm(list(groups.values()), **keywords)
        helm._watch(model)
        return helm

    def _with_other_trained_modules(self, model: nn.Module, trained: Mapping[Tensor, Any]) -> nn.Module:
        """One module that holds all `trained` parameters. A trainer may keep some in its loss, or in several."""
        everything = nn.ModuleDict({"model": model})
        lacking = trained.keys() - set(model.parameters())
        for name, value in vars(self).items():
            modules = list(value.values()) if isinstance(value, dict) else [value]
            for number, module in enumerate(modules):
                if isinstance(module, nn.Module) and not lacking.isdisjoint(module.parameters()):
                    everything[f"{name}{number or ''}"] = module
                    lacking -= set(module.parameters())
        everything["other"] = nn.ParameterList([param for param in trained if param in lacking])
        return everything


class _TellsLength(TrainerCallback):
    def on_train_begin(self, args: Any, state: Any, control: Any, **keywords: Any) -> None:
        # A checkpoint has been loaded by now.
        _unwrapped(keywords["optimizer"])._follow_trainer(state.max_steps, state.global_step)


class _TellsEpochs(TrainerCallback):
    def on_train_begin(self, args: Any, state: Any, control: Any, **keywords: Any) -> None:
        # The state's own number of epochs is rounded up, and is huge for a stream.
        if has_length(batches := keywords["train_dataloader"]):
            epoch_steps = math.ceil(len(batches) / args.gradient_accumulation_steps)
            _innermost(keywords["optimizer"])._follow_epochs(state.max_steps / max(epoch_steps, 1))


def _check_backend(trainer: Trainer) -> None:
    """Refuse what hands an optimizer flat pieces of the parameters, or steps without one."""
    sharding = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    obstacles = {
        "DeepSpeed": trainer.is_deepspeed_enabled or trainer.args.deepspeed,
        "FSDP1": trainer.is_fsdp_enabled and getattr(sharding, "fsdp_version", 1) != 2,
        "XLA's FSDP": trainer.is_fsdp_xla_enabled,
        "SageMaker's model parallelism": is_sagemaker_mp_enabled(),
    }
    for name, is_used in obstacles.items():
        if is_used:
            raise ValueError(
                f"Helm cannot train under {name}, which does not hand the optimizer each parameter in its own shape. "
                "Use DDP, or FSDP2: fsdp=True, fsdp_config={'version': 2}."
            )
    if "lomo" in (name := OptimizerNames(trainer.args.optim).value) or "layerwise" in name:
        raise ValueError(f"optim={name!r} steps during the backward pass, and so would bypass Helm. Leave optim out.")
