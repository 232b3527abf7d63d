"""What every pass over a data set needs: the model without its wrapper, in evaluation mode, and its batches."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchlopt import _internals
from torchlopt._tree import tree_leaves, tree_map

NO_BATCHES = "batches is empty, or an iterator that was used up, so there is no curvature."


class Batch(NamedTuple):
    """Inputs and targets on the model's device, and the number of their rows."""

    x: Any
    y: Any
    size: int

    def output_of(self, model: nn.Module) -> Any:
        """A dict holds keyword arguments."""
        return model(**self.x) if isinstance(self.x, Mapping) else model(self.x)


def unwrapped(model: Any, caller: str) -> nn.Module:
    """The module inside DDP, if it has something to train."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} needs the model itself, and got a {type(model).__name__}.")
    if not any(param.requires_grad for param in model.parameters()):
        raise ValueError("No parameter of the model requires a gradient, so there is no curvature.")
    return model.module if isinstance(model, DistributedDataParallel) else model


def parts_of(batch: Any, device: torch.device, one_by_one: bool = False) -> Iterator[Batch]:
    """The whole of a pair (x, y), or each of its rows. An empty one has no part."""
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise ValueError(f"Each of the batches must be a pair (x, y), got a {type(batch).__name__}.")
    x, y = dict(batch[0]) if isinstance(batch[0], Mapping) else batch[0], batch[1]
    size = next((len(leaf) for leaf in tree_leaves((x, y)) if isinstance(leaf, Tensor) and leaf.ndim), 1)
    for rows in (slice(row, row + 1) for row in range(size)) if one_by_one else [slice(size)][:size]:

        def part(leaf: Any, rows: slice = rows) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            return (leaf[rows] if leaf.shape[:1] == (size,) else leaf).to(device)

        yield Batch(tree_map(part, x), tree_map(part, y), rows.stop - (rows.start or 0))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """An optimizer on this model does not take the passes in here for its own."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.inference_mode(False), _internals.probing():
            yield
    finally:
        for module, is_training in modes:
            module.training = is_training
