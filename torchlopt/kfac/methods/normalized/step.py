"""`NormalizedStep`: what the default method does whether it steps the parameters or rewrites their gradients."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchlopt import _cuda_graph
from torchlopt._precision import full_precision_products
from torchlopt.kfac.blocks.base import Tensors
from torchlopt.kfac.curvature.model import ModelCurvature
from torchlopt.kfac.curvature.sums import Sums
from torchlopt.kfac.methods.base import OPTIONAL_STATS, BoundStep, Groups, Method, StepInputs, as_tensors, warn_of_skip
from torchlopt.kfac.methods.normalized.buckets import Bucket, place_of
from torchlopt.learned.guard import all_finite
from torchlopt.learned.kernels.bound import addresses
from torchlopt.optim.state import Entries, SplitState

_NOT_COMPUTED = as_tensors(dict.fromkeys(OPTIONAL_STATS, math.nan)) | {"burnin": False}


class NormalizedStep(BoundStep):
    """Bound once to `state`, which it steps in place. `group_of` numbers each parameter's group.

    A subclass fills `_buckets`, and `_shares` with `shares_of_work`. Then it calls `_note_addresses`.
    """

    _buckets: Sequence[Bucket]
    _shares: list[float]

    def __init__(self, method: Method, curvature: ModelCurvature, group_of: dict[str, int], state: SplitState) -> None:
        self._method, self._curvature, self._group_of, self.state = method, curvature, group_of, state
        self.device, self._places = curvature.device, list(map(place_of, curvature.params.values()))
        self._masked_reader, self._failure_reader = _cuda_graph.LateReader(), _cuda_graph.LateReader()
        self._failures = torch.zeros_like(state.shared["count"])
        self._reported = {"masked": None, "failures": 0.0}

    def fits(self, curvature: ModelCurvature, own: Mapping[Tensor, Entries]) -> bool:
        params = self._curvature.params
        return (
            curvature is self._curvature
            and self._places == list(map(place_of, params.values()))
            and all(own.get(param) is self.state.own[key] for key, param in params.items())
            and self._addresses == self._present_addresses()
        )

    def follow_state(self) -> None:
        self._reported["masked"] = None

    def step_(self, inputs: StepInputs) -> dict[str, Any]:
        """Only a step with `sums` waits for a device, and only once. The others leave "skipped" as a tensor there."""
        groups, shared, sums = inputs.groups, self.state.shared, inputs.sums
        stats = {"step": shared["step"], "loss": math.nan if inputs.loss is None else inputs.loss} | _NOT_COMPUTED
        stats |= {"learning_rate": groups[0]["lr"], "momentum": groups[0]["momentum"], "damping": groups[0]["damping"]}
        grads = self._gradients(inputs)
        is_taken: Tensor | bool = sums is None or sums.are_finite(all_finite(list(grads.values())).log())
        if is_taken:
            self._prepare_(grads, groups)
            if sums is not None:
                self._update_curvature_(sums, groups)
            is_taken = self._apply_(grads, groups)
        if isinstance(is_taken, Tensor) and not _cuda_graph.may_read(self.device):
            self._count_masked(is_taken)
            stats["skipped"] = sums is None and ~is_taken
        elif is_taken:
            stats["skipped"] = False
        else:
            warn_of_skip("gradient or curvature")
            shared["skipped_steps"] += 1
            return stats | {"skipped": True}
        shared["step"] += not _cuda_graph.is_capturing(self.device)
        return stats

    def _gradients(self, inputs: StepInputs) -> Tensors:
        return inputs.grads

    def _prepare_(self, grads: Tensors, groups: Groups) -> None:
        """Before the curvature is updated."""

    @abstractmethod
    def _invert_(self, due: list[bool], groups: Groups) -> list[Tensor]:
        """Those of `_shares` that are `due`, and any that is new. Returns which succeeded: the others keep theirs."""

    @abstractmethod
    def _apply_(self, grads: Tensors, groups: Groups) -> Tensor | bool:
        """Take the step if the gradients are finite, and say whether they were."""

    def _update_curvature_(self, sums: Sums, groups: Groups) -> None:
        shared, method = self.state.shared, self._method
        if not shared["loss_scale"]:
            shared["loss_scale"] = float(sums.loss_scale)
        terms = shared["terms"]
        found = sums.terms.to(terms) if isinstance(sums.terms, Tensor) else torch.full_like(terms, sums.terms)
        terms.copy_(terms.lerp(found, 0.2).where(terms > 0, found))
        for bucket in self._buckets:
            bucket.update_factors_(sums.blocks, method.curvature_ema, method.robust_curvature)
        # The updates within one period of the inverses take turns at inverting, with equal work.
        period, whole_period = method._periods(shared["step"])
        turns = whole_period // period
        self._invert_and_report_(
            [int(share * turns) == shared["step"] // period % turns for share in self._shares], groups
        )

    def _invert_and_report_(self, due: list[bool], groups: Groups) -> None:
        with full_precision_products(self.device):
            succeeded = self._invert_(due, groups)
        if not succeeded:
            return
        self._failures += (~torch.cat([_cuda_graph.to_device(each, self.device).flatten() for each in succeeded])).sum()
        if (failures := self._failure_reader.read(self._failures)) and failures != self._reported["failures"]:
            self._reported["failures"] = failures
            warnings.warn("K-FAC could not invert a factor, and keeps its last inverse. Raise damping.", stacklevel=2)

    def _count_masked(self, is_finite: Tensor) -> None:
        masked = self._masked_reader.read(self.state.shared["masked_steps"].add_(~is_finite))
        if masked is not None:
            if masked > (self._reported["masked"] or 0):
                warn_of_skip("gradient")
            self._reported["masked"] = masked

    def _note_addresses(self) -> None:
        dicts = self.state.shared, *self.state.own.values()
        self._tensors = [(each, name) for each in dicts for name, value in each.items() if isinstance(value, Tensor)]
        self._addresses = self._present_addresses()

    def _present_addresses(self) -> list[int] | None:
        try:
            return addresses([entries[name] for entries, name in self._tensors])
        except KeyError:
            return None
