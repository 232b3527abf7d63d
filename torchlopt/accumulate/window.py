"""`GradientWindow`: the drop-in's running mean of gradients and of the loss."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlopt import _cuda_graph
from torchlopt._distributed import Ranks, is_sharded
from torchlopt._precision import working_dtype
from torchlopt.accumulate.buffers import Buffers, Number
from torchlopt.accumulate.graphs import DeviceCounters
from torchlopt.transform.schedules import as_scalar

_EMPTY = {"mini_step": 0, "weight": 0.0, "loss": 0.0, "loss_weight": 0.0}
# A prime above any usual k, so that each micro-batch of a run rounds with draws of its own.
_DRAWS_PER_WINDOW = 4099


class Totals(NamedTuple):
    """A window over all ranks. Its gradient is `factor` times the mean."""

    weight: Number
    loss: Number | None
    factor: Number


class GradientWindow:
    """A buffer is zero unless its parameter has had a gradient in this window.

    Attributes:
        counters: Until `catch_up`, "mini_step" counts the micro-batches that a device may have skipped.
        present: The parameters that are known to have had a dense gradient.
        sparse: The windows of those that have had only sparse ones, as sparse tensors.
        report: The skip rule's last.
        skipped: The micro-batches that are known to have been skipped.
    """

    def __init__(self, use_mean: bool, dtype: torch.dtype | None) -> None:
        self.counters: dict[str, Any] = {**_EMPTY, "gradient_step": 0, "has_updated": False}
        self.buffers, self.on_device = Buffers(dtype), DeviceCounters()
        self.present: dict[Tensor, None] = {}
        self.sparse: dict[Tensor, Tensor] = {}
        self.report: Any = ()
        self.skipped = 0
        self._use_mean, self._dtype = use_mean, dtype
        # For each micro-batch that a device may have skipped: whether it did, and the parameters.
        self._unread: list[tuple[Tensor, list[Tensor]]] = []

    def __getstate__(self) -> dict[str, Any]:
        counters = self.saved_counters()
        names = "present", "sparse", "report", "skipped", "_use_mean", "_dtype"
        kept = {name: getattr(self, name) for name in names}
        return kept | {"counters": counters, "buffers": dict(self.buffers)}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        GradientWindow.__init__(self, saved["_use_mean"], saved["_dtype"])
        self.buffers.update(saved["buffers"])
        vars(self).update(saved, buffers=self.buffers)

    def gradient_step(self, device: torch.device) -> Tensor:
        """The count of inner steps, on `device`."""
        return self.on_device.steps(device, self.counters["gradient_step"])

    def begin_micro_batch(self, device: torch.device) -> None:
        """Open the window, if it is not open."""
        self.gradient_step(device)
        self.on_device.mark_closed(False)
        if _cuda_graph.is_capturing(device) and not self.on_device.is_open_in_graph:
            self.on_device.open_in_graph(self.forget)

    def add(self, grads: Mapping[Tensor, Tensor], weight: Number, loss: Number | None, skips: Tensor | None) -> None:
        """Count a micro-batch, unless a device `skips` it. With no weight, its gradient and loss may be anything."""
        counters = self.counters
        counters["mini_step"] += 1
        sparse = {param: grad for param, grad in grads.items() if grad.is_sparse}
        grads = {param: grad for param, grad in grads.items() if not grad.is_sparse} if sparse else grads
        if skips is not None:
            self._unread.append((skips, list(grads) if isinstance(weight, Tensor) or weight else []))
        if not isinstance(weight, Tensor) and not weight:
            return
        if skips is None:
            self.present.update(dict.fromkeys(grads))
        else:
            weight = as_scalar(weight, skips.device).masked_fill(skips, 0)
        counters["weight"] = counters["weight"] + weight
        if loss is not None:
            counters["loss_weight"] = total = counters["loss_weight"] + weight
            counters["loss"] = counters["loss"] + _if_any(weight, (loss - counters["loss"]) * weight / total)
        share = _if_any(weight, weight / counters["weight"]) if self._use_mean else weight
        if params := self.present | {param: None for _, params in self._unread for param in params}:
            self.buffers.mix_(params, grads, 1 - share if self._use_mean else 1.0, share, self._rounding_count(params))
        if self._use_mean:
            self.sparse = {param: held * (1 - share) for param, held in self.sparse.items()}
        for param, grad in sparse.items():
            added = grad.to(working_dtype(param)) * share
            self.sparse[param] = (self.sparse[param] + added if param in self.sparse else added).coalesce()
        if self.sparse:
            self._make_dense([param for param in self.sparse if param in self.present])

    def gradients(self) -> dict[Tensor, Tensor]:
        """The window's, in their parameters' dtypes."""
        sparse = {param: held.to(param.dtype) for param, held in self.sparse.items()}
        return self.buffers.as_gradients(self.present) | sparse

    def count_skips(self, number: int) -> None:
        """Note that `number` more micro-batches were skipped."""
        self.skipped += number
        if number:
            warnings.warn(
                "MultiSteps skipped a micro-batch, by its skip rule or for a GradScaler's overflow. It left no trace. "
                "If optimizer.skipped_steps keeps growing, the model is not training: check lr and the data.",
                RuntimeWarning,
                stacklevel=2,
            )

    def catch_up_on_replays(self) -> None:
        """Learn how many windows a graph has run."""
        if (steps := self.on_device.read()) not in (None, self.counters["gradient_step"]):
            self.counters.update(gradient_step=steps, has_updated=True)

    def catch_up(self) -> None:
        """Learn all that only the device knows. That waits for it, if a graph or a skip is involved."""
        self.catch_up_on_replays()
        if not self._unread:
            return
        unread, self._unread = self._unread, []
        flags = torch.stack([flag for flag, _ in unread])
        skips = [False] * len(unread) if flags.is_meta else flags.tolist()
        for is_skipped, (_, params) in zip(skips, unread, strict=True):
            self.present.update(dict.fromkeys([] if is_skipped else params))
        self.counters["mini_step"] -= sum(skips)
        self.count_skips(sum(skips))

    def saved_counters(self) -> dict[str, Any]:
        """`counters`, all on the host."""
        self.catch_up()
        return {name: on_host(value) if isinstance(value, Tensor) else value for name, value in self.counters.items()}

    def load(self, counters: Mapping[str, Any], gradients: Mapping[Tensor, Tensor]) -> None:
        """Undo a save, in the buffers that there are. Tensors in `gradients` may be kept."""
        self.catch_up()
        self.clear()
        self.counters.update((name, counters[name]) for name in self.counters)
        self.sparse = {param: value.to(working_dtype(param)) for param, value in gradients.items() if value.is_sparse}
        gradients = {param: value for param, value in gradients.items() if not value.is_sparse}
        self.buffers.update((param, value) for param, value in gradients.items() if param not in self.buffers)
        for buffer, value in zip(self.buffers.of(gradients), gradients.values(), strict=True):
            buffer.copy_(value)
        self.present.update(dict.fromkeys(gradients))
        self.on_device.load(self.counters["gradient_step"])
        self.on_device.mark_closed(not self.counters["mini_step"])

    def join_ranks(self, ranks: Ranks, params: Sequence[Tensor]) -> Totals:
        """Make the buffers those of all ranks' micro-batches. Sharded gradients are that already."""
        weight, loss, loss_weight = (self.counters[name] for name in ("weight", "loss", "loss_weight"))
        if ranks.size > 1:
            own, loss, loss_weight = map(on_host, (weight, loss, loss_weight))
            numbers = [own, loss * loss_weight, loss_weight, *(param in self.present for param in params)]
            numbers += [param in self.sparse for param in params]
            weight, loss, loss_weight, *anywhere = ranks.table(numbers, params[0].device).sum(0).tolist()
            loss /= loss_weight or 1
            self.present.update(dict.fromkeys(compress(params, anywhere)))
            listed = list(compress(params, anywhere[len(params) :]))
            only_sparse = [param for param in listed if param not in self.present]
            # NCCL adds up only dense tensors.
            self._make_dense(listed)
            whole = self.buffers.of(param for param in params if param in self.present and not is_sharded(param))
            if whole and weight:
                torch._foreach_mul_(whole, own / weight if self._use_mean else 1 / ranks.size)
                ranks.sum_(whole)
            for param in only_sparse:
                self.sparse[param] = self.buffers.pop(param).to(working_dtype(param)).to_sparse(1)
                del self.present[param]
        has_loss = isinstance(loss_weight, Tensor) or loss_weight
        return Totals(weight, loss if has_loss else None, 1.0 if self._use_mean else weight / ranks.size)

    def count_step(self, device: torch.device) -> None:
        """Note that the inner optimizer has stepped."""
        self.gradient_step(device).add_(1)
        self.counters.update(has_updated=True, gradient_step=self.counters["gradient_step"] + 1)

    def clear(self) -> None:
        """Start the next window."""
        self.buffers.zero_(param for param in self.present if param in self.buffers)
        self.forget()
        self.on_device.mark_closed(True)

    def forget(self) -> None:
        """The host's part of `clear`, which is all that a capture has done."""
        self.present.clear()
        self.sparse.clear()
        self.counters.update(_EMPTY)
        self.on_device.close_in_graph()

    def _make_dense(self, params: Sequence[Tensor]) -> None:
        for param, buffer in zip(params, self.buffers.of(params), strict=True):
            self.present[param] = None
            if param in self.sparse:
                buffer.add_(self.sparse.pop(param).to(buffer.dtype))

    def _rounding_count(self, params: Mapping[Tensor, None]) -> Number:
        if self._dtype is None or self._dtype.itemsize > 2:
            return 0
        count = self.gradient_step(next(iter(params)).device).long() * _DRAWS_PER_WINDOW + self.counters["mini_step"]
        return count - torch.stack([skips for skips, _ in self._unread]).sum() if self._unread else count


def on_host(number: Number) -> float:
    """Wait for a number. The meta device has none to give, and 1 stands in."""
    return 1.0 if isinstance(number, Tensor) and number.is_meta else float(number)


def _if_any(weight: Number, value: Number) -> Number:
    return torch.where(weight > 0, value, 0) if isinstance(weight, Tensor) else value
