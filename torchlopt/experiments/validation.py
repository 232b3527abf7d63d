"""Scoring a model on a split: its loss, and the metrics that a run asks for."""

import itertools
import math
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchlopt._tree import tree_leaves
from torchlopt.experiments.batches import RandomBatches, each_row_once
from torchlopt.experiments.criteria import LOSS, TASK_METRICS, check_metric
from torchlopt.experiments.real.scored import ScoredTask
from torchlopt.tasks import ModuleTask
from torchlopt.tasks.calls import arguments_of, entry_of, loss_of

# A function of the user's gets all outputs at once.
_MAX_OUTPUTS = 2**28
_IGNORED = -100


class Validator:
    """Every run sees the same batches.

    Args:
        batches: At most this many are scored.
        distinct: The loss sees each row once, as the metrics always do. If not, its batches are drawn as in training.

    Attributes:
        faults: For each metric that has raised or given no finite number, the first message.
    """

    def __init__(
        self, task: ModuleTask, module: nn.Module, batches: int, metrics: Sequence[str] = (), distinct: bool = False
    ) -> None:
        self._task, self._module, self._batches, self._distinct = task, module, batches, distinct
        self._device, self._metrics = next(module.parameters()).device, list(map(check_metric, metrics))
        self._functions = {name: _imported(name) for name in self._metrics if ":" in name}
        self.faults: dict[str, str] = {}
        if metrics and task.datasets.outer_valid is None and not isinstance(task, ScoredTask):
            raise ValueError(f"{task.name} has no validation split, so it has no {metrics[0]}. Give it valid_data.")

    def check_metrics(self) -> None:
        """Refuse a metric that cannot be taken of the untrained model. A NaN may still mend with training."""
        found = self._measured(1)
        if missing := [name for name in self._metrics if name not in found]:
            own = ", ".join(found) if isinstance(self._task, ScoredTask) else "valid_loss"
            raise ValueError(f"{self._task.name} has no metric {missing[0]}. Use {own}.")
        for name, value in found.items():
            if isinstance(value, Exception):
                raise ValueError(_fault(name, value)) from value

    @torch.no_grad()
    def training_loss(self) -> float:
        """On fixed batches of the training split."""
        return self._loss(self._task.datasets.train, "train_loss", self._batches)

    @torch.no_grad()
    def scores(self) -> dict[str, float]:
        """The validation loss, and the metrics that gave a finite number."""
        if self._task.datasets.outer_valid is None and not isinstance(self._task, ScoredTask):
            return {}
        loss = (found := self._measured(self._batches)).pop(LOSS)
        scores = {LOSS: loss}
        for name, value in found.items():
            if isinstance(value, float) and math.isfinite(value):
                scores[name] = value
            elif math.isfinite(loss):
                self.faults.setdefault(name, _fault(name, value))
        return scores

    def _loss(self, split: Any, label: str, most: int) -> float:
        if not self._distinct:
            batches = itertools.islice(RandomBatches(split, self._device, label), most)
            return float(torch.stack([self._task._loss_of(self._module, batch) for batch in batches]).mean())
        total, rows = torch.zeros((), device=self._device), 0
        for batch in each_row_once(split, most, self._device):
            total += self._task._loss_of(self._module, batch).detach().float() * (count := len(tree_leaves(batch)[0]))
            rows += count
        return float(total) / rows

    def _measured(self, batches: int) -> dict[str, Any]:
        """The validation loss, and each metric or what it raised."""
        if isinstance(self._task, ScoredTask):
            return self._task.scores(self._module)
        wants_outputs = set(self._metrics) - {"perplexity", *TASK_METRICS}
        found = self._from_outputs(batches) if wants_outputs else {}
        if not (wants_outputs and self._distinct):
            found[LOSS] = self._loss(self._task.datasets.outer_valid, LOSS, batches)
        return found | ({"perplexity": math.exp(min(found[LOSS], 700))} if "perplexity" in self._metrics else {})

    def _from_outputs(self, batches: int) -> dict[str, Any]:
        """In one pass, in which each row counts once."""
        sums = {name: [0.0, 0.0] for name in (LOSS, *self._metrics) if name in (LOSS, *_SUMS)}
        kept = list[tuple[Tensor, Tensor]]()
        for loss, outputs, targets in self._outputs(batches):
            for name, totals in sums.items():
                parts = (len(targets) * float(loss), len(targets)) if name == LOSS else _SUMS[name](outputs, targets)
                totals[:] = (total + float(part) for total, part in zip(totals, parts, strict=True))
            if self._functions:
                if outputs.numel() * self._batches > _MAX_OUTPUTS:
                    raise ValueError(
                        f"{self._batches} batches have more than {_MAX_OUTPUTS:,} outputs, which is all that a metric "
                        "of yours is handed. Lower valid_batches."
                    )
                kept.append((outputs.float().cpu(), targets.cpu()))
        found: dict[str, Any] = {name: total / count if count else math.nan for name, (total, count) in sums.items()}
        if "rmse" in found:
            found["rmse"] = math.sqrt(found["rmse"])
        for name, function in self._functions.items():
            try:
                found[name] = float(function(*map(torch.cat, zip(*kept, strict=True))))
            except Exception as error:
                found[name] = error
        return found

    def _outputs(self, batches: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The loss; the logits, or the outputs; and the targets that they predict."""
        for batch in each_row_once(self._task.datasets.outer_valid, batches, self._device):
            args, kwargs, given = arguments_of(self._module, batch, self._task.loss_fn is not None)
            output = self._module(*args, **kwargs)
            outputs = output if isinstance(output, Tensor) else entry_of(output, "logits")
            targets = kwargs.get("labels", given)
            if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor) and outputs.ndim):
                raise ValueError(f"A metric needs logits and labels, and {self._task.name} lacks them. Use valid_loss.")
            if self._task.loss_fn is None and _predicts_next_token(self._module.modules()):
                outputs, targets = outputs[:, :-1], targets[:, 1:]
            yield loss_of(output, given, self._task.loss_fn), outputs, targets


def _imported(name: str) -> Callable[[Tensor, Tensor], Any]:
    try:
        return pkgutil.resolve_name(name[4:])
    except Exception as error:
        raise ValueError(
            f"The metric {name[4:]} cannot be imported ({type(error).__name__}: {error}). "
            "Put its module in the working directory."
        ) from error


def _fault(name: str, outcome: float | Exception) -> str:
    what = f"raised {type(outcome).__name__}: {outcome}" if isinstance(outcome, Exception) else f"gave {outcome}"
    return f"The metric {name.rpartition(':')[2]} {what[:300]}. It must take (outputs, targets) and give a number."


def _predicts_next_token(modules: Iterable[Any]) -> bool:
    """Hugging Face's decoders shift their labels themselves."""
    return any(
        hasattr(each, "can_generate") and each.can_generate() and not each.config.is_encoder_decoder for each in modules
    )


def _hits(outputs: Tensor, targets: Tensor) -> Tensor:
    """How many are right, and how many count."""
    if not targets.is_floating_point() and outputs.shape[:-1] == targets.shape:
        counts = targets != _IGNORED
        return torch.stack([((outputs.argmax(-1) == targets) & counts).sum(), counts.sum()])
    if outputs.shape == targets.shape and bool(((targets == 0) | (targets == 1)).all()):
        return torch.stack([((outputs > 0) == (targets == 1)).sum(), targets.new_full((), targets.numel()).long()])
    raise ValueError(
        "Accuracy needs classes, and this task's targets are real numbers. Rank by valid_loss, "
        "or for a CSV column of class numbers add task.data.classify=true."
    )


def _squared_errors(outputs: Tensor, targets: Tensor) -> tuple[Tensor, int]:
    """Their sum, and how many they are."""
    if outputs.shape != targets.shape or not targets.is_floating_point():
        raise ValueError("rmse needs a real target for each output, and this task has classes. Use accuracy.")
    return (outputs.float() - targets).square().sum(), targets.numel()


_SUMS: dict[str, Callable[[Tensor, Tensor], Any]] = {"accuracy": _hits, "rmse": _squared_errors}
