"""Deciding whether a micro-batch counts, and with what weight, without waiting for a device."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchlopt import _cuda_graph
from torchlopt._checks import check_not_negative
from torchlopt._distributed import Ranks, gathered, is_sharded, local
from torchlopt._precision import widen
from torchlopt.accumulate.buffers import Buffers, Number
from torchlopt.accumulate.skip import SkipRule, call_skip_rule, skip_large_updates, skip_not_finite
from torchlopt.transform.chunks import Chunk, squared_norm_of
from torchlopt.transform.schedules import as_scalar


class LateWarning:
    """A warning whose cause may be known only to a device. It then comes up to 200 calls late."""

    def __init__(self, message: str) -> None:
        self._message, self._reader, self._given = message, _cuda_graph.LateReader(), 0.0
        self._count: Tensor | None = None

    def give_if(self, cause: Tensor) -> None:
        """Warn if the 0-dim `cause` is true."""
        if self._count is None or self._count.device != cause.device:
            with torch.inference_mode(False):
                self._count, self._given = torch.zeros((), dtype=torch.int32, device=cause.device), 0.0
        self._give(self._reader.read(self._count.add_(cause)))

    def catch_up(self) -> None:
        """Wait for the device, and warn of what it has found."""
        if self._count is not None and not self._count.is_meta:
            self._give(self._count.item())

    def _give(self, count: float | None) -> None:
        if count is not None and count > self._given:
            self._given = count
            warnings.warn(self._message, stacklevel=3)


def checked_weight(weight: Number | None, device: torch.device, must_read: bool, warning: LateWarning) -> Number:
    """A micro-batch's weight. One that stays on its device cannot be refused, and counts as 0 if it is invalid."""
    if not isinstance(weight, Tensor):
        check_not_negative("weight", size := 1.0 if weight is None else weight)
        return float(size)
    if weight.numel() != 1:
        raise ValueError(f"weight must be one number, got a tensor of shape {tuple(weight.shape)}. Pass its sum.")
    if weight.device != device:
        _cuda_graph.refuse_capture(device, "the weight is on another device", f"Pass a tensor on {device}.")
    if must_read or _cuda_graph.may_read(weight.device):
        return checked_weight(weight.item(), device, must_read, warning)
    weight = as_scalar(weight.reshape(()), device)
    valid = weight.nan_to_num(0, 0, 0).clamp_min(0)
    warning.give_if(valid != weight)
    return valid


def unscaled(grads: Mapping[Tensor, Tensor], scale: Tensor) -> dict[Tensor, Tensor]:
    """Divide by a GradScaler's scale: in place, but for float16, in which small gradients would then vanish."""
    grads = {param: widen(grad) if grad.dtype is torch.float16 else grad for param, grad in grads.items()}
    kinds = defaultdict(list)
    for grad in grads.values():
        kinds[grad.device, grad.dtype].append(local(grad))
    for (device, _), alike in kinds.items():
        torch._foreach_div_(alike, _cuda_graph.to_device(scale.reshape(()), device))
    return grads


def with_values(sparse: Tensor, values: Tensor) -> Tensor:
    """A coalesced gradient, after its values have been screened."""
    return torch.sparse_coo_tensor(sparse.indices(), values, sparse.shape, check_invariants=False, is_coalesced=True)


def should_skip(rule: SkipRule, grads: Mapping[Tensor, Tensor], step: Tensor, buffers: Buffers) -> tuple[Tensor, Any]:
    """What `rule` says, and its report. On a device our own rules see the gradients in chunks, for few launches."""
    is_plain = not any(is_sharded(param) or grad.shape != param.shape for param, grad in grads.items())
    if is_plain and not _cuda_graph.may_read(step.device):
        if rule is skip_not_finite:
            matrices = (layout.gather(layout.select(grads), zeroed=True)[0] for layout in buffers.layouts(grads))
            total = torch.stack([skip_not_finite(each, step, None)[1]["num_not_finite"] for each in matrices]).sum()
            return total > 0, {"should_skip": total > 0, "num_not_finite": total}
        if isinstance(rule, functools.partial) and rule.func is skip_large_updates:
            squares = squared_norm_of([Chunk(layout, grads) for layout in buffers.layouts(grads)])
            return call_skip_rule(rule, [squares.sqrt()], step, list(grads))
    skips, report = call_skip_rule(rule, list(grads.values()), step, list(grads))
    return gathered(skips) if is_sharded(skips) else skips, report


def fingerprint_of(grads: Mapping[Tensor, Tensor]) -> Number:
    """A number that is equal on ranks whose gradients have been averaged already."""
    if any(map(is_sharded, grads)):
        return 1.0
    widest = torch.float64 if any(grad.dtype is torch.float64 for grad in grads.values()) else torch.float32
    norms = torch._foreach_norm(list(grads.values()), 2, widest)
    return torch.stack([norm.to(norms[0].device) for norm in norms]).sum()


def agree(
    ranks: Ranks, device: torch.device, skips: Tensor | bool, factor: Number, fingerprint: Number, warning: LateWarning
) -> Tensor:
    """Whether any rank skips. It warns if they would give one averaged gradient different `factor`s."""
    own = torch.stack([as_scalar(each, device) for each in (skips, factor, fingerprint)])
    table = own.new_zeros(ranks.size, len(own))
    table[ranks.rank] = own
    ranks.sum_([table])
    _, same_factor, same_gradient = (table == own).all(0)
    warning.give_if((own[2] != 0) & same_gradient & ~same_factor)
    return table[:, 0].any()
