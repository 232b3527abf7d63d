"""`Window`: the drop-in's running mean of gradients and of the loss."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlopt._distributed import Ranks, is_sharded
from torchlopt._precision import working_dtype

_EMPTY = {"mini_step": 0, "weight": 0.0, "loss": 0.0, "loss_weight": 0.0}


class Totals(NamedTuple):
    """A window over all ranks. Its gradient is `factor` times the mean."""

    weight: float
    loss: float | None
    factor: float


class Window:
    """A buffer is zero unless its parameter is `present`, that is, has had a gradient in this window."""

    def __init__(self, use_mean: bool, dtype: torch.dtype | None) -> None:
        self.counters: dict[str, Any] = {**_EMPTY, "gradient_step": 0, "has_updated": False}
        self.buffers: dict[Tensor, Tensor] = {}
        self.present: dict[Tensor, None] = {}
        self.report: Any = ()
        self._use_mean, self._dtype = use_mean, dtype

    def buffer(self, param: Tensor) -> Tensor:
        """The parameter's buffer, made on first use, and moved if the parameter has been."""
        place = param.device, self._dtype or working_dtype(param)
        buffer = self.buffers.get(param)
        if buffer is None or (buffer.device, buffer.dtype) != place:
            buffer = self.buffers[param] = self.zeros_for(param) if buffer is None else buffer.to(*place)
        return buffer

    def zeros_for(self, param: Tensor) -> Tensor:
        """An empty buffer, which is not kept."""
        return torch.zeros_like(param, dtype=self._dtype or working_dtype(param))

    def add(self, grads: Mapping[Tensor, Tensor], weight: float, loss: float | None) -> None:
        """Count a micro-batch. With no weight, its gradient and loss may be anything."""
        counters = self.counters
        counters["mini_step"] += 1
        if not weight:
            return
        counters["weight"] += weight
        if loss is not None:
            counters["loss_weight"] += weight
            counters["loss"] += (loss - counters["loss"]) * weight / counters["loss_weight"]
        share = weight / counters["weight"] if self._use_mean else weight
        self.present.update(dict.fromkeys(grads))
        if buffers := [self.buffer(param) for param in self.present]:
            if self._use_mean and share < 1:
                torch._foreach_mul_(buffers, 1 - share)
            if grads:
                torch._foreach_add_([self.buffers[param] for param in grads], list(grads.values()), alpha=share)

    def join_ranks(self, ranks: Ranks, params: Sequence[Tensor]) -> Totals:
        """Make the buffers those of all ranks' micro-batches. Sharded gradients are that already."""
        weight, loss, loss_weight = (self.counters[name] for name in ("weight", "loss", "loss_weight"))
        if ranks.size > 1:
            numbers = [weight, loss * loss_weight, loss_weight, *(param in self.present for param in params)]
            own = weight
            weight, loss, loss_weight, *anywhere = ranks.table(numbers, params[0].device).sum(0).tolist()
            loss /= loss_weight or 1
            self.present.update((param, None) for param, count in zip(params, anywhere, strict=True) if count)
            whole = [self.buffer(param) for param in params if param in self.present and not is_sharded(param)]
            if whole:
                torch._foreach_mul_(whole, own / weight if self._use_mean else 1 / ranks.size)
                ranks.sum_(whole)
        return Totals(weight, loss if loss_weight else None, 1.0 if self._use_mean else weight / ranks.size)

    def gradient(self, param: Tensor) -> Tensor | None:
        """What the inner optimizer gets. It is the buffer itself where the dtypes allow."""
        return self.buffer(param).to(param.dtype) if param in self.present else None

    def clear(self) -> None:
        """Start the next window."""
        if self.present:
            torch._foreach_zero_([self.buffers[param] for param in self.present])
        self.present.clear()
        self.counters.update(_EMPTY)
