"""What runs are ranked by. These are names alone: nothing here imports a user's metric."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torchlopt.experiments.results import Result

LOSS, TRAINING_LOSS = "valid_loss", "train_loss"
_BUILT_IN = {LOSS: "validation loss", "accuracy": "accuracy", "perplexity": "perplexity", "rmse": "RMSE"}
# Only the tasks that score themselves have these.
TASK_METRICS = ("return", "sample_distance", "solution_error", "test_accuracy")
_BUILT_IN |= {name: name.replace("_", " ") for name in TASK_METRICS}
_HIGHER_IS_BETTER = ("accuracy", "return", "test_accuracy")
_OWN = re.compile(r"(min|max):\w+(\.\w+)+")
_CHOICES = "accuracy, perplexity, rmse, or a function of yours as max:module.name or min:module.name"


def check_metric(name: Any) -> str:
    """`name`, if it is a metric's."""
    if not isinstance(name, str) or not (name in _BUILT_IN or _OWN.fullmatch(name)):
        raise ValueError(f"There is no metric {name!r}. Choose {_CHOICES}.")
    return name


class Criterion(NamedTuple):
    """A metric on the validation split, at the end of a run or at its best point; or the final training loss."""

    metric: str
    at_best: bool = False

    @classmethod
    def parse(cls, text: Any) -> "Criterion":
        """From a value of `rank_by`."""
        if text == TRAINING_LOSS:
            return cls(text)
        try:
            metric = check_metric(text.removeprefix("best_") if isinstance(text, str) else text)
        except ValueError:
            raise ValueError(
                f"Runs cannot be ranked by {text!r}. Choose train_loss, valid_loss, {_CHOICES}. "
                "With best_ before it, a run counts at its best point."
            ) from None
        return cls(metric, metric != text)

    def __str__(self) -> str:
        return "best_" * self.at_best + self.metric

    @property
    def label(self) -> str:
        """For people to read."""
        name = "training loss" if self.metric == TRAINING_LOSS else _BUILT_IN.get(self.metric, self.metric[4:])
        return "best " * self.at_best + name

    @property
    def sign(self) -> int:
        """Turns a value into a cost, which is better when lower, and back."""
        return -1 if self.metric in _HIGHER_IS_BETTER or self.metric.startswith("max:") else 1

    @property
    def twin(self) -> "Criterion":
        """The same metric at the other point. The training loss has only its end."""
        return self._replace(at_best=not self.at_best and self.metric != TRAINING_LOSS)

    def curve(self, run: Result) -> list[list[float]]:
        """Rows of steps, seconds and cost."""
        points = run.curve if self.metric == TRAINING_LOSS else run.validation.get(self.metric, [])
        return [[steps, seconds, self.sign * value] for steps, seconds, value in points]

    def cost(self, run: Result) -> float:
        """Infinite if the run did not finish, or lacks the value."""
        if run.status != "finished":
            return math.inf
        final = {TRAINING_LOSS: run.train_loss, LOSS: run.valid_loss}.get(self.metric, math.inf)
        curve = [] if self.metric == TRAINING_LOSS else self.curve(run)
        costs = [cost for steps, _, cost in curve if self.at_best or steps == run.config["steps"]]
        return min([final, *costs])

    def order(self, runs: Sequence[Result]) -> tuple[float, float]:
        """What a setting is sorted by: its median cost, and where that ties, as accuracies do, its validation loss."""
        return median_cost(map(self.cost, runs)), median_cost(map(Criterion(LOSS, self.at_best).cost, runs))


def median_cost(costs: Iterable[float]) -> float:
    """Infinite if there is none."""
    ordered = sorted(costs) or [math.inf]
    return (ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2
