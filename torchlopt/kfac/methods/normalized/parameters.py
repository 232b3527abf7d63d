"""`ParameterStep`: the step of `KFAC`. It is Helm's, on Helm's kernels, with K-FAC's inverses in place of its roots."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchlopt import _cuda_graph
from torchlopt.kfac.blocks.base import Tensors
from torchlopt.kfac.methods.base import LEARNING_RATE, Groups, StepInputs
from torchlopt.kfac.methods.normalized import helm_state
from torchlopt.kfac.methods.normalized.buckets import Bucket, alike, blocks_by_form
from torchlopt.kfac.methods.normalized.damping import shares_of_work
from torchlopt.kfac.methods.normalized.factors_for_helm import Damping, Matrix, invert_
from torchlopt.kfac.methods.normalized.step import NormalizedStep
from torchlopt.kfac.parameters import penalised
from torchlopt.learned.guard import Guard
from torchlopt.learned.helm.geometry import geometry_of_state
from torchlopt.learned.helm.group_settings import settings_row
from torchlopt.learned.helm.records import Settings
from torchlopt.learned.helm.schedule import Schedule
from torchlopt.learned.kernels import dispatch
from torchlopt.learned.kernels.bound import BoundKernel
from torchlopt.learned.kernels.interface import Binding
from torchlopt.learned.kernels.steps import own_state
from torchlopt.optim.adamw_settings import LEAST_MULTIPLIER, highest_rate
from torchlopt.optim.groups import Member
from torchlopt.optim.step_sizes import StepSizes

# Of Helm's step, in a model that is mostly frozen. K-FAC's direction is less evenly spread, so at an equal size it
# moves the outputs more: enough to make a pretrained model collapse under its adapters.
ADAPTERS_SHARE = 0.6
# Of all steps under the empirical Fisher, which says less of the curvature. With more, a small GAN often goes astray.
EMPIRICAL_SHARE = 0.7
# At first the damping is so many times more, and by this step half of that. A step of fixed size would otherwise go
# to the flattest directions, while the steepest still have far to go.
EARLY_DAMPING, EARLY_STEPS = 10, 100


class _Verdict(Guard):
    """Only notes what the kernel found, since K-FAC counts its skipped steps in its state."""

    is_finite: Tensor | bool = True

    def allows(self, gradients_are_finite: Tensor | bool, loss: Tensor | None) -> Tensor | bool:
        self.is_finite = gradients_are_finite
        return gradients_are_finite


class ParameterStep(NormalizedStep):
    """A parameter that is no matrix, or whose layer K-FAC does not know, steps as under Helm."""

    def __init__(self, *arguments: Any, model: nn.Module, members: Mapping[str, Member]) -> None:
        super().__init__(*arguments)
        curvature, own, marks = self._curvature, self.state.own, helm_state.marks_of(model, members)
        whole = sum(param.numel() for param in model.parameters() if not is_lazy(param))
        are_adapters = 2 * sum(map(Tensor.numel, curvature.params.values())) < whole
        share = EMPIRICAL_SHARE if self._method.estimation_mode == "fisher_empirical" else 1.0
        self._step_shares = share, ADAPTERS_SHARE if are_adapters else share
        for key, param in curvature.params.items():
            own[key] = helm_state.completed(own[key], param, marks[key])
        self._buckets = [Bucket(blocks, own) for blocks in blocks_by_form(curvature, self._group_of)]
        self._marks, self._verdict, self._matrices = marks, _Verdict(), dict[str, Matrix]()
        for key, blocks in alike({block: block.layer.lead.key for block in curvature.blocks}).items():
            if Matrix.fits(blocks, geometry_of_state(curvature.params[key], self._helms(key))):
                self._matrices[key] = Matrix(blocks, own[key])
        self._shares = shares_of_work([matrix.inversion_cost for matrix in self._matrices.values()])
        self._kernel: BoundKernel | None = None
        self._keys: list[str] = []
        # A CUDA graph holds only the addresses of a kernel's tables.
        self._captured: set[BoundKernel] = set()
        self._has_news = True
        self._note_addresses()

    def follow_state(self) -> None:
        super().follow_state()
        self._has_news = True

    def _gradients(self, inputs: StepInputs) -> Tensors:
        grads = inputs.grads
        if self._method.decoupled_weight_decay is False:
            params, decays = self._curvature.params, [float(group["weight_decay"] or 0) for group in inputs.groups]
            decayed = ((key, decay) for key in grads if (decay := decays[self._group_of[key]]))
            grads = grads | {key: penalised(params[key]).mul_(decay).add_(grads[key]) for key, decay in decayed}
        return grads

    def _prepare_(self, grads: Tensors, groups: Groups) -> None:
        for group in groups:
            group["highest_lr"] = highest_rate(group, group["highest_lr"], self.state.shared["step"])

    def _invert_(self, due: list[bool], groups: Groups) -> list[Tensor]:
        factor = 1 + EARLY_DAMPING * EARLY_STEPS / (EARLY_STEPS + self.state.shared["step"])
        dampings = [
            Damping(factor * float(group["damping"]), group["highest_lr"] < LEAST_MULTIPLIER) for group in groups
        ]
        turns = zip(self._matrices.items(), due, strict=True)
        wanted = {each: dampings[self._group_of[key]] for (key, each), is_due in turns if each.needs_inverses(is_due)}
        return invert_(wanted, self.state.shared["terms"])

    def _apply_(self, grads: Tensors, groups: Groups) -> Tensor | bool:
        keys = [key for key, grad in grads.items() if grad.numel()]
        if not keys:
            return True
        params, own = [self._curvature.params[key] for key in keys], [grads[key] for key in keys]
        if self._has_news or keys != self._keys:
            self._start_(keys, groups)
        if self._kernel is None or keys != self._keys or not self._kernel.fits(params, own):
            self._keys, self._kernel = keys, self._bind(keys, params, own, len(groups))
        if _cuda_graph.is_capturing(self.device):
            self._captured.add(self._kernel)
        self._follow_groups(self._kernel.binding, groups)
        self._kernel.step(params, own, None)
        if self._has_news and (isinstance(self._verdict.is_finite, Tensor) or self._verdict.is_finite):
            self._has_news = False
            for key in keys:
                self.state.own[key]["has_stepped"] = True
        return self._verdict.is_finite

    def _start_(self, keys: list[str], groups: Groups) -> None:
        """Look at the weights of those that take their first step, and invert what an older state lacks."""
        self._has_news = True
        for key in keys:
            if not (entries := self.state.own[key])["has_stepped"]:
                first = helm_state.first_entries(self._curvature.params[key], self._marks[key])
                entries["tensors/signals"].copy_(first["tensors/signals"])
        self._invert_and_report_([False] * len(self._shares), groups)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _bind(self, keys: list[str], params: list[Tensor], grads: list[Tensor], groups: int) -> BoundKernel:
        cure = "Take one step outside the graph first, with gradients for the same parameters."
        _cuda_graph.refuse_capture(self.device, "it would allocate tables", cure)
        # Each group has one row for the tensors whose factors are Helm's own, and one for the others.
        shared, rows = self.state.shared, [2 * self._group_of[key] + (key in self._matrices) for key in keys]
        plan, sizes = {name: shared[f"model/{name}"] for name in Schedule._fields}, StepSizes(params, rows, 2 * groups)
        binding = Binding(
            *helm_state.helms_weights(), params, list(map(self._helms, keys)), plan, shared["count"], sizes
        )
        binding.guard, binding.settings = self._verdict, StepSizes(params, rows, 2 * groups, Settings._fields)
        kernel = dispatch.bind(binding, grads, compiled=True, plain=True)
        assert kernel is not None
        shared.update({f"model/{name}": value for name, value in binding.model.items()}, count=binding.count)
        self._note_addresses()
        return kernel

    def _follow_groups(self, binding: Binding, groups: Groups) -> None:
        decoupled, rates, settings = self._method.decoupled_weight_decay, [], []
        for group in groups:
            max_step = group["highest_lr"] if group["highest_lr"] < LEAST_MULTIPLIER else 0.0
            unit, own = max_step or LEARNING_RATE, settings_row(max_step, group["weight_decay"], group.get("epochs"))
            if decoupled is not None:
                own |= {"weight_decay": 0.0, "shrinkage": unit * own["weight_decay"] * decoupled}
            own["log_momentum_odds"] = _log_odds(float(group["momentum"])) - _log_odds(self._method.default_momentum)
            for share, has_own_factors in zip((1, 1) if max_step else self._step_shares, (1.0, 0.0), strict=True):
                rates.append(group | {"lr": group["lr"] * (share / unit), "weight_decay": 0.0})
                settings.append(own | {"has_own_factors": has_own_factors, "shrinkage": own["shrinkage"] / share})
        assert binding.settings is not None
        binding.step_sizes.update(rates)
        binding.settings.update(settings)

    def _helms(self, key: str) -> Tensors:
        return own_state(self.state.own[key])


def _log_odds(momentum: float) -> float:
    return math.log(max(momentum, 1e-30) / (1 - momentum))
