"""Tasks whose training loss says too little of a model, so that they judge it themselves."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchlopt._random import drawing_from, stream
from torchlopt.tasks import ModuleTask
from torchlopt.tasks.calls import LossFn


class ScoredTask(ModuleTask):
    """`score(module)` gives the task's own metrics by name. A "valid_loss" among them takes the usual one's place."""

    def __init__(
        self,
        make_module: Callable[[], nn.Module],
        loss_fn: LossFn | None,
        data: Any,
        batch_size: int,
        score: Callable[[Any], dict[str, Tensor]],
        **options: Any,
    ) -> None:
        super().__init__(make_module, loss_fn, data, batch_size, **options)
        self._score = score

    def scores(self, module: nn.Module) -> dict[str, float]:
        """Every run is scored with the same random numbers."""
        with drawing_from(stream("scores", device=next(module.parameters()).device)):
            return {name: float(value) for name, value in self._score(module).items()}


def sliced_wasserstein(samples: Tensor, data: Tensor, directions: int = 256) -> Tensor:
    """The Wasserstein-2 distance between as many rows of each, as a root mean square over random directions."""
    axes = nn.functional.normalize(torch.randn(directions, data.shape[1], device=samples.device))
    ours, theirs = ((axes @ rows.to(samples.device).T).sort().values for rows in (samples, data))
    return (ours - theirs).square().mean().sqrt()
