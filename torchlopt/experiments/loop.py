"""`Training`: an ordinary PyTorch loop. It needs no Hydra."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchlopt._distributed import local
from torchlopt._random import copy_of, drawing_from, stream
from torchlopt.experiments import parallel
from torchlopt.experiments.batches import RandomBatches, ShuffledBatches
from torchlopt.experiments.validation import Validator
from torchlopt.tasks import ModuleTask

_BATCH_NORM_BATCHES = 30


class Training:
    """One seed gives every optimizer the same batches and dropout.

    Args:
        module: The model, in DDP or FSDP2 if there are several ranks.
        accumulate: A step's gradient is the mean over this many batches.
        shuffle: Pass over the rows, and do not draw them with replacement.
        clip: The largest norm of a step's gradient.
    """

    def __init__(
        self,
        task: ModuleTask,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        schedule: Callable[[int], float] | None,
        seed: int,
        *,
        autocast: torch.dtype | None = None,
        accumulate: int = 1,
        shuffle: bool = False,
        clip: float | None = None,
    ) -> None:
        self.task, self.device, self.model = task, next(module.parameters()).device, parallel.unwrapped(module)
        self._module, self._optimizer, self._schedule, self._step = module, optimizer, schedule, 0
        self._autocast, self._accumulate, self._clip = autocast, accumulate, clip
        self._trainable = [param for param in module.parameters() if param.requires_grad]
        self._rates: list[Any] = [group.get("lr") for group in optimizer.param_groups]
        for group in optimizer.param_groups if schedule else ():
            # As torch's schedulers do. Else our optimizers would take the warm-up's first rates for AdamW's.
            group["initial_lr"] = group["lr"]
        (rank, self._ranks), split = parallel.rank_and_size(), task.datasets.train
        own = (rank,) if rank else ()
        self._batches: RandomBatches | ShuffledBatches = (
            ShuffledBatches(split, self.device, seed, rank, self._ranks)
            if shuffle
            else RandomBatches(split, self.device, seed, "batches", *own)
        )
        self._dropout = stream(seed, "dropout", *own, device=self.device)
        # A schedule-free optimizer trains at one point, and gives another as its result.
        getattr(optimizer, "train", lambda: None)()

    def advance(self, steps: int) -> list[float]:
        """Take `steps` steps, and return their losses, as means over the ranks."""
        optimizer, losses = self._optimizer, list[Tensor]()

        def closure() -> Any:
            optimizer.zero_grad()
            loss = self._backward(batches)
            if self._clip is not None:
                nn.utils.clip_grad_norm_(self._trainable, self._clip, foreach=True)
            if len(losses) == number:
                losses.append(loss.detach())
            return loss

        with drawing_from(self._dropout):
            for number in range(steps):  # noqa: B007
                batches = [next(self._batches) for _ in range(self._accumulate)]
                if self._schedule is not None:
                    factor = self._schedule(self._step)
                    for group, rate in zip(optimizer.param_groups, self._rates, strict=True):
                        group["lr"] = factor * rate
                optimizer.step(closure)
                self._step += 1
        stacked = torch.stack(losses)
        if self._ranks > 1:
            dist.all_reduce(stacked.div_(self._ranks))
        return stacked.tolist()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """The model as it would be if the run ended now. Afterwards training goes on, to the same bits."""
        optimizer: Any = self._optimizer
        is_averaged = hasattr(optimizer, "eval")
        helms_average = optimizer.averaged() if getattr(optimizer, "_average", None) else nullcontext()
        with torch.no_grad(), helms_average, self._precision(), drawing_from(copy_of(self._dropout)):
            tensors = [*self.model.parameters(), *self.model.buffers()] if is_averaged else []
            kept = [local(tensor).clone() for tensor in tensors]
            if is_averaged:
                optimizer.eval()
                self._renew_batch_norm()
            self.model.eval()
            try:
                yield
            finally:
                self.model.train()
                parallel.reshard(self.model)
                if is_averaged:
                    optimizer.train()
                for tensor, old in zip(tensors, kept, strict=True):
                    local(tensor).copy_(old)

    def final_losses(self, batches: int) -> dict[str, float]:
        """The training and the validation loss, on batches that are the same for every run."""
        validator = Validator(self.task, self.model, batches)
        with self.evaluating():
            return {"train_loss": validator.training_loss(), **validator.scores()}

    def state_dict(self) -> dict[str, Any]:
        """This rank's part of the run."""
        parts: dict[str, Any] = {"model": self.model, "optimizer": self._optimizer, "batches": self._batches}
        state = {name: part.state_dict() for name, part in parts.items()}
        return state | {"step": self._step, "dropout": self._dropout.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from there."""
        self.model.load_state_dict(state["model"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._batches.load_state_dict(state["batches"])
        self._step, _ = state["step"], self._dropout.set_state(state["dropout"])

    def _backward(self, batches: list[Any]) -> Tensor:
        if len(batches) == 1:
            with self._precision():
                loss = self.task._loss_of(self._module, batches[0])
            loss.backward()
            return loss
        losses = []
        for number, batch in enumerate(batches, 1):
            with parallel.syncing(self._module, number == len(batches)):
                with self._precision():
                    loss = self.task._loss_of(self._module, batch)
                (loss / len(batches)).backward()
            losses.append(loss.detach())
        return torch.stack(losses).mean()

    def _precision(self) -> AbstractContextManager[Any]:
        if self._autocast is None:
            return nullcontext()
        # Its cache would keep a schedule-free optimizer's other weights.
        return torch.autocast(self.device.type, self._autocast, cache_enabled=False)

    def _renew_batch_norm(self) -> None:
        """Its averages belong to the point that was trained at."""
        if any(getattr(module, "track_running_stats", False) for module in self.model.modules()):
            batches = RandomBatches(self.task.datasets.train, self.device, "batch norm")
            for batch in itertools.islice(batches, _BATCH_NORM_BATCHES):
                self.task._loss_of(self.model, batch)
