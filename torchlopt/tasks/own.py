"""A user's own model on any data, for configs."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from torchlopt.tasks.images import ImageData
from torchlopt.tasks.models.losses import cross_entropy
from torchlopt.tasks.module_task import ModuleTask
from torchlopt.tasks.tables import TableData
from torchlopt.tasks.text import TextData, windows

_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cross_entropy": cross_entropy,
    "binary_cross_entropy": F.binary_cross_entropy_with_logits,
    "mse": F.mse_loss,
}


def own_task(
    model: Callable[[], nn.Module] | nn.Module,
    data: Any,
    loss: str | Callable[[Any, Any], Tensor] | None = None,
    batch_size: int = 64,
    *,
    valid_data: Any = None,
    context: int = 64,
    max_loss: float | None = None,
    name: str | None = None,
) -> ModuleTask:
    """A `ModuleTask` from what a `load_*` function returns, or from a `Dataset` of pairs.

    Args:
        model: Builds the module. Given a module itself, every episode starts from its weights.
        loss: "cross_entropy" (classes last), "binary_cross_entropy", "mse", a criterion, a function, or "model" for
            the `loss` in its own output. By default the first for text and classes, and "mse" for real
            targets. A `Dataset` has no default.
        valid_data: A `Dataset`'s validation split.
        context: The characters in an example of text.
    """
    if isinstance(data, TextData):
        loss, data, valid_data = loss or "cross_entropy", windows(data.train, context), windows(data.valid, context)
    elif isinstance(data, TableData | ImageData):
        loss, data, valid_data = loss or ("cross_entropy" if data.classes else "mse"), data.train, data.valid
    loss_fn = _LOSSES.get(loss) if isinstance(loss, str) else loss
    if loss != "model" and not callable(loss_fn):
        raise ValueError(f"loss must be one of {[*_LOSSES, 'model']}, a criterion or a function, got {loss!r}.")
    return ModuleTask(model, loss_fn, data, batch_size, valid_data=valid_data, max_loss=max_loss, name=name)
