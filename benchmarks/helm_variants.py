"""What the optimizers of benchmarks/conf build."""

from typing import Any

import torch

import torchlopt
from torchlopt.learned import Helm2


class ToldLate(torchlopt.Helm):
    """It starts with no length, and `finish_in` is called at 80% of `num_steps`."""

    def __init__(self, model: torch.nn.Module, num_steps: int, **options: Any) -> None:
        super().__init__(model, **options)
        self._left, self._told_at = num_steps, num_steps // 5
        self.register_step_post_hook(self._count)

    def _count(self, *_: Any) -> None:
        self._left -= 1
        if self._left == self._told_at:
            self.finish_in(self._left)


class Untrained(torchlopt.Helm):
    """The controller's output weights are zero."""

    def __init__(self, model: torch.nn.Module, weights: Any, **options: Any) -> None:
        super().__init__(model, weights=(Helm2(), Helm2().init(torch.Generator())), **options)
