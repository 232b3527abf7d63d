"""Helm's running average of the weights. It lies above the kernels, so it serves every path.

    share   = 1 - (count at the last update / count)**9
    average <- average + share * (weights - average)

So step t counts in proportion to t**8, and at any length the average lags by a tenth of the run.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchlopt import _cuda_graph
from torchlopt._distributed import local
from torchlopt.optim.state import Entries, SplitState

_POWER = 9
# It is updated every fourth step, and after each 128 steps that period is 4 longer. More updates gained nothing.
_PERIOD, _STAGE = 4, 128
# Bounds the scratch of an update in half precision.
_TENSORS_AT_ONCE = 32
_PREFIX = "average/"
_UPDATED_AT, _IS_SWAPPED = f"{_PREFIX}updated_at", f"{_PREFIX}is_swapped"
# Half precision would lose small steps, so what its rounding leaves over is kept under the entry's name and this.
_REMAINDER = "_remainder"


class WeightAverage:
    """Its tensors are entries of the optimizer's state. While the model holds the average, they hold the weights.

    Attributes:
        norms: The layers, such as BatchNorm, whose running statistics are averaged too.
        depth: How many `averaged()` blocks are open.
    """

    def __init__(self) -> None:
        self.norms: list[nn.Module] = []
        self.depth, self.is_swapped, self._is_in_graph = 0, False, False
        # The host's copies. On a device they count a skipped step as one in which the weights stood still.
        self._steps = self._updated_at = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"depth": 0, "_is_in_graph": False}

    def add_entries_(self, parts: SplitState, params: Mapping[str, Tensor]) -> None:
        """To a fresh state."""
        parts.shared.update((name, torch.zeros_like(parts.shared["count"])) for name in (_UPDATED_AT, _IS_SWAPPED))
        for entries, name, tensor in self._places({params[key]: own for key, own in parts.own.items()}, parts.shared):
            entries[name] = tensor.detach().clone()
            if tensor.dtype.itemsize == 2:
                entries[name + _REMAINDER] = torch.zeros_like(tensor)

    def follow_stored_state(self, shared: Entries) -> None:
        """It waits for the device."""
        found = [shared.get(name) for name in ("count", _UPDATED_AT, _IS_SWAPPED)]
        self._steps, self._updated_at, is_swapped = (0 if each is None or each.is_meta else int(each) for each in found)
        self.is_swapped = bool(is_swapped)

    def after_step_(self, state: Mapping[Tensor, Entries], shared: Entries) -> None:
        """Take in the weights, if that is due."""
        count, last = shared["count"], shared[_UPDATED_AT]
        self._is_in_graph = self._is_in_graph or _cuda_graph.is_capturing(count.device)
        if self._is_in_graph:
            # A replay runs no Python. So only the device knows the count, and gives most steps a share of 0.
            now = torch.where(_is_due(count, last), count, last)
            self._mix_(state, shared, 1 - (last / now.clamp_min(1)) ** _POWER)
            last.copy_(now)
            return
        self._steps += 1
        if _is_due(self._steps, self._updated_at) and _cuda_graph.may_read(count.device):
            # Some of those steps may have been skipped.
            self._steps = count.item()
        if _is_due(self._steps, self._updated_at):
            self._mix_(state, shared, 1 - (self._updated_at / self._steps) ** _POWER)
            self._updated_at = self._steps
            last.copy_(count)

    @torch.no_grad()
    def swap_(self, state: Mapping[Tensor, Entries], shared: Entries, to_average: bool) -> None:
        """Have the model hold the average, or its own weights again. Until the first update they are the same."""
        if to_average == self.is_swapped or not (self._updated_at or self._is_in_graph):
            return
        for entries, name, tensor in self._places(state, shared):
            if name in entries:
                kept = local(tensor).clone()
                local(tensor).copy_(local(entries[name]))
                local(entries[name]).copy_(kept)
        self.is_swapped = to_average
        shared[_IS_SWAPPED].fill_(to_average)
        torch.clear_autocast_cache()

    def _places(self, state: Mapping[Tensor, Entries], shared: Entries) -> Iterator[tuple[Entries, str, Tensor]]:
        """Each tensor of the model, and where its average is kept."""
        for param, entries in state.items():
            yield entries, f"{_PREFIX}weights", param
        for number, norm in enumerate(self.norms):
            for name in ("running_mean", "running_var"):
                if not nn.parameter.is_lazy(buffer := getattr(norm, name)):
                    yield shared, f"{_PREFIX}{number}/{name}", buffer

    def _mix_(self, state: Mapping[Tensor, Entries], shared: Entries, share: Tensor | float) -> None:
        kinds: dict[tuple[torch.device, torch.dtype, int], list[list[Tensor]]] = {}
        for entries, name, tensor in self._places(state, shared):
            if names := [each for each in (name, name + _REMAINDER) if each in entries]:
                if entries[name].dtype is not tensor.dtype or entries[name].device != tensor.device:
                    entries.update((each, entries[each].to(tensor)) for each in names)
                row = [local(tensor), *(local(entries[each]) for each in names)]
                kinds.setdefault((tensor.device, tensor.dtype, len(row)), []).append(row)
        for (*_, width), rows in kinds.items():
            if width == 2:
                weights, averages = zip(*rows, strict=True)
                _lerp_(averages, weights, share)
                continue
            for start in range(0, len(rows), _TENSORS_AT_ONCE):
                _compensated_lerp_(*zip(*rows[start : start + _TENSORS_AT_ONCE], strict=True), share=share)


def with_average_of(saved: SplitState, fresh: SplitState) -> SplitState:
    """`saved`, with the entries of an average that `fresh` has. One that was not saved begins at the next step."""

    def fitted(entries: Entries, like: Entries) -> Entries:
        kept = {name: value for name, value in entries.items() if name in like or not name.startswith(_PREFIX)}
        return kept and {name: value for name, value in like.items() if name.startswith(_PREFIX)} | kept

    own = {key: fitted(entries, fresh.own[key]) for key, entries in saved.own.items()}
    return SplitState(fitted(saved.shared, fresh.shared), own)


def _is_due(count: Any, last: Any) -> Any:
    return count - last >= _PERIOD * (last // _STAGE + 1)


def _lerp_(starts: Any, ends: Any, share: Any) -> None:
    torch._foreach_lerp_(starts, ends, [share.to(starts[0])] * len(starts) if isinstance(share, Tensor) else share)


def _compensated_lerp_(weights: Any, averages: Any, remainders: Any, *, share: Tensor | float) -> None:
    """Kahan's summation."""
    scratch = torch._foreach_sub(weights, averages)
    _lerp_(remainders, scratch, share)
    torch._foreach_copy_(scratch, averages)
    torch._foreach_add_(averages, remainders)
    torch._foreach_sub_(scratch, averages)
    torch._foreach_add_(remainders, scratch)
