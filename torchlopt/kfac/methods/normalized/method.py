"""`Normalized`: the default method's settings, blocks and state. `help(KFAC)` gives its formulas."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchlopt import _cuda_graph
from torchlopt._checks import check_positive
from torchlopt.kfac.blocks import Block, Diagonal
from torchlopt.kfac.blocks.piecewise import CachedDiagonal, CachedKronecker, PiecewiseKronecker
from torchlopt.kfac.capture.layers import MATRIX_TAGS
from torchlopt.kfac.curvature.model import ModelCurvature
from torchlopt.kfac.methods.base import LEARNING_RATE, BoundStep, Method, counters_of
from torchlopt.kfac.methods.normalized import helm_state
from torchlopt.kfac.methods.normalized.gradients import GradientStep
from torchlopt.kfac.methods.normalized.parameters import ParameterStep
from torchlopt.learned.helm.geometry import geometry_of
from torchlopt.learned.helm.schedule import first_schedule
from torchlopt.optim import adamw_settings
from torchlopt.optim.groups import Member, check_settings, members_of
from torchlopt.optim.state import Entries, SplitState


class Normalized(Method):
    """Its groups may hold AdamW's settings, and keep the highest `lr` that they have had."""

    rule, default_momentum, default_damping = "kfac-normalized", 0.9, 0.01
    periods = {0: (1, 1), 4: (2, 2), 10: (5, 5), 40: (10, 20), 100: (20, 40), 240: (40, 40)}  # noqa: RUF012
    counts_terms, rate_without_limit, newest_format, plans_run = True, LEARNING_RATE, 3, True
    _economises, _has_velocity = True, False

    def first_shared(self, like: Tensor, num_steps: int | None = None) -> Entries:
        """The counters of the host, and beside them what a graph's replay must advance or read."""
        counts = {name: like.new_zeros((), dtype=torch.int64) for name in ("count", "masked_steps")}
        plan = {f"model/{name}": value for name, value in first_schedule(num_steps, like)._asdict().items()}
        return (
            super().first_shared(like)
            | counts
            | {"terms": like.new_zeros(())}
            | ({} if self.writes_gradients else plan)
        )

    def completed(self, own: dict[str, Entries], model: nn.Module, members: Mapping[str, Member]) -> dict[str, Entries]:
        """With Helm's entries."""
        marks = {} if self.writes_gradients else helm_state.marks_of(model, members)
        return own | {key: helm_state.completed(own[key], members[key].param, marks[key]) for key in marks}

    def step_elements(self, model: nn.Module, members: Mapping[str, Member]) -> dict[str, int]:
        marks = {} if self.writes_gradients else helm_state.marks_of(model, members)
        shapes = {key: geometry_of(members[key].param.shape, own).state_shapes() for key, own in marks.items()}
        return {key: sum(map(math.prod, own.values())) for key, own in shapes.items()}

    def prepare_group(self, group: dict[str, Any]) -> None:
        group["highest_lr"] = adamw_settings.given_rate(group)
        group["momentum"] = group["betas"][0] if "betas" in group else group["momentum"]

    def check_group(self, group: dict[str, Any]) -> None:
        check_settings(
            group | {"weight_decay": group["weight_decay"] or 0},
            ("lr", "momentum", "weight_decay"),
            adamw_settings.NAMES,
        )
        adamw_settings.check_adamw_settings(group)
        if group.get("epochs") is not None:
            check_positive("epochs", group["epochs"])
        if group["momentum"] >= 1:
            raise ValueError(f"momentum must be below 1, got {group['momentum']!r}.")

    @torch.inference_mode(False)
    @torch.no_grad()
    def bind(self, optimizer: Any, curvature: ModelCurvature, group_of: dict[str, int]) -> BoundStep:
        cause = "it would allocate K-FAC's state"
        _cuda_graph.refuse_capture(curvature.device, cause, "Take a step outside the graph first.")
        own = {key: dict(entries) for key, entries in curvature.complete_state(optimizer.state).items()}
        shared = dict(counters_of(optimizer))
        for name, first in self.first_shared(
            next(iter(curvature.likes().values())), optimizer._planned_steps()
        ).items():
            value: Any = shared.get(name, first)
            shared[name] = value.to(first, copy=True) if isinstance(first, Tensor) else value
        arguments = self, curvature, group_of, SplitState(shared, own)
        if self.writes_gradients:
            return GradientStep(*arguments)
        return ParameterStep(*arguments, model=optimizer._collector.model, members=members_of(optimizer.param_groups))

    def _block_class(self, tag: str) -> type[Block]:
        if self.writes_gradients:
            return CachedKronecker if tag in MATRIX_TAGS else CachedDiagonal
        return PiecewiseKronecker if tag in MATRIX_TAGS else Diagonal
