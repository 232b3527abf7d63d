"""`Training`: an ordinary PyTorch loop."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchlopt._random import drawing_from, stream
from torchlopt._tree import tree_index, tree_leaves
from torchlopt.tasks import ModuleTask
from torchlopt.tasks.data.batches import Split, draw_batches

# Batches are drawn many at a time, up to these limits, since one small draw costs a tenth of a small step.
_CHUNK_BYTES, _CHUNK_BATCHES = 2**20, 64
_BATCH_NORM_BATCHES = 30


class Training:
    """One seed gives every optimizer the same batches and dropout."""

    def __init__(
        self,
        task: ModuleTask,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        schedule: Callable[[int], float] | None,
        seed: int,
    ) -> None:
        self.task, self.device = task, next(module.parameters()).device
        self._module, self._optimizer, self._schedule, self._step = module, optimizer, schedule, 0
        self._rates: list[Any] = [group.get("lr") for group in optimizer.param_groups]
        self._batches = self._batches_of(task.datasets.train, seed, "batches")
        self._dropout = stream(seed, "dropout", device=self.device)
        # A schedule-free optimizer trains at one point, and gives another as its result.
        getattr(optimizer, "train", lambda: None)()

    def advance(self, steps: int) -> list[float]:
        """Take `steps` steps, and return their losses."""
        module, optimizer, loss_of, losses = self._module, self._optimizer, self.task._loss_of, list[Tensor]()

        def closure() -> Any:
            optimizer.zero_grad()
            loss = loss_of(module, batch)
            loss.backward()
            if len(losses) == number:
                losses.append(loss.detach())
            return loss

        with drawing_from(self._dropout):
            for number in range(steps):  # noqa: B007
                batch = next(self._batches)
                if self._schedule is not None:
                    factor = self._schedule(self._step)
                    for group, rate in zip(optimizer.param_groups, self._rates, strict=True):
                        group["lr"] = factor * rate
                optimizer.step(closure)
                self._step += 1
        return torch.stack(losses).tolist()

    @torch.no_grad()
    def final_losses(self, batches: int) -> dict[str, float]:
        """End the training, and score the model on batches that are the same for every run."""
        if hasattr(self._optimizer, "eval"):
            self._optimizer.eval()
            with drawing_from(self._dropout):
                # BatchNorm's averages belong to the point that was trained at.
                for batch in itertools.islice(self._batches, _BATCH_NORM_BATCHES):
                    self.task._loss_of(self._module, batch)
        self._module.eval()
        losses = {}
        for name, split in {
            "train_loss": self.task.datasets.train,
            "valid_loss": self.task.datasets.outer_valid,
        }.items():
            if split is not None:
                data = itertools.islice(self._batches_of(split, name), batches)
                losses[name] = float(torch.stack([self.task._loss_of(self._module, batch) for batch in data]).mean())
        return losses

    def _batches_of(self, split: Split, *labels: int | str) -> Iterator[Any]:
        key, count = stream(*labels, device=self.device), 1
        while True:
            chunk = draw_batches(split, key, count, self.device)
            if not isinstance(chunk, dict) and all(isinstance(part, Tensor) for part in chunk):
                yield from zip(*chunk, strict=True)
            else:
                yield from (tree_index(chunk, index) for index in range(count))
            size = sum(leaf.nbytes for leaf in tree_leaves(chunk)) // count
            count = max(1, min(_CHUNK_BATCHES, _CHUNK_BYTES // size))
