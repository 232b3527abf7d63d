"""What `KFAC` asks of a method, and what the steps of all methods share."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from torchlopt._distributed import Ranks
from torchlopt._precision import widen
from torchlopt._stored import kfac as stored
from torchlopt.kfac.blocks.base import Tensors
from torchlopt.kfac.capture.modules import knows_type
from torchlopt.kfac.curvature.linearisation import Linearisation
from torchlopt.kfac.curvature.model import ModelCurvature
from torchlopt.kfac.curvature.sums import Sums
from torchlopt.kfac.losses.criteria import Objective
from torchlopt.kfac.settings import Settings
from torchlopt.optim.groups import Member
from torchlopt.optim.state import Entries, SplitState

Groups = Sequence[dict[str, Any]]

LEARNING_RATE = 0.1
# The statistics that only some steps compute. The others report NaN.
OPTIONAL_STATS = ("rho", "new_loss", "quad_model_change", "scaled_grad_norm_sq")


class StepInputs(NamedTuple):
    """`grads` and `sums` are averaged over `ranks`. Only a step that measures the curvature has `sums`."""

    groups: Groups
    grads: Tensors
    sums: Sums | None
    linearisations: Sequence[tuple[Linearisation, float]]
    loss: Tensor | None
    ranks: Ranks
    objective: Objective


class BoundStep(ABC):
    """A method's step on one `state`, which is a copy of the optimizer's until that takes it over."""

    state: SplitState

    @abstractmethod
    def step_(self, inputs: StepInputs) -> dict[str, Any]:
        """Advance `state`, write to the parameters, and return the statistics."""

    def fits(self, curvature: ModelCurvature, own: Mapping[Tensor, Entries]) -> bool:
        """Whether it can take the next step too, on these blocks and the optimizer's `own` state."""
        return False

    def follow_state(self) -> None:  # noqa: B027
        """Take note of a load into the state's tensors."""

    def adapt_damping_(self, inputs: StepInputs, stats: dict[str, Any], loss_now: Callable[[], Any]) -> None:  # noqa: B027
        """Under `use_adaptive_damping`, revise the groups' damping after the step that gave `stats`."""


@dataclass(kw_only=True, eq=False)
class Method(Settings, ABC):
    """One way to step, with its settings. `multi_device` may be None, for automatic.

    Attributes:
        rule: Its name in a state dict.
        periods: From each of these steps on, the periods of the curvature and of the inverses, if `grows_periods`.
        counts_terms: It reads how many terms a batch's loss has.
        rate_without_limit: The default `lr`, if it takes AdamW's rates too.
        plans_run: It steps by Helm's schedule.
        follows_saved_method: The user chose none, so a loaded state does.
        writes_gradients: The direction goes to `.grad`, and the parameters stay, as in `Preconditioner`.
    """

    rule: ClassVar[str]
    default_momentum: ClassVar[float]
    default_damping: ClassVar[float | None]
    periods: ClassVar[Mapping[int, tuple[int, int]]]
    counts_terms: ClassVar[bool] = False
    rate_without_limit: ClassVar[float | None] = None
    newest_format: ClassVar[int] = 2
    plans_run: ClassVar[bool] = False

    num_burnin_steps: int = 0
    robust_curvature: bool = True
    scales_constraint: bool = False
    grows_periods: bool = False
    follows_saved_method: bool = False
    decoupled_weight_decay: bool | None = False
    writes_gradients: bool = False
    format_version: int

    @property
    def needs_closure(self) -> bool:
        """Whether an adaptive mode is on."""
        return self._adapts_step or self.use_adaptive_damping

    def curvature_of(self, model: nn.Module, members: Mapping[str, Member]) -> ModelCurvature:
        """The blocks that it gives `members`."""
        return ModelCurvature(model, members, self, stored.generic_params(model, self.format_version, knows_type))

    def first_shared(self, like: Tensor) -> Entries:
        """The state that belongs to no parameter."""
        return first_counters() | {"loss_scale": 0.0}

    def completed(self, own: dict[str, Entries], model: nn.Module, members: Mapping[str, Member]) -> dict[str, Entries]:
        """The blocks' state of `members`, with first values for whatever else its step keeps."""
        return own

    def step_elements(self, model: nn.Module, members: Mapping[str, Member]) -> dict[str, int]:
        """How many numbers its step keeps for those parameters for which that is not one for each element."""
        return {}

    def prepare_group(self, group: dict[str, Any]) -> None:
        """Complete a new param group."""

    @abstractmethod
    def check_group(self, group: dict[str, Any]) -> None:
        """Refuse a param group that it cannot follow."""

    @abstractmethod
    def bind(self, optimizer: torch.optim.Optimizer, curvature: ModelCurvature, group_of: dict[str, int]) -> BoundStep:
        """Its step on a copy of the optimizer's state. `group_of` numbers each parameter's group."""

    def _periods(self, step: int) -> tuple[int, int]:
        if not self.grows_periods:
            return super()._periods(step)
        return self.periods[max(start for start in self.periods if start <= step)]


def first_counters() -> Entries:
    """A skipped step counts in `skipped_steps` alone."""
    return {"step": 0, "burnin_steps": 0, "skipped_steps": 0}


def counters_of(optimizer: torch.optim.Optimizer) -> Entries:
    """The shared state of a `KFAC`, also before its first step."""
    return optimizer.param_groups[0]["shared_state"] or first_counters() | {"loss_scale": 0.0}


def updates_so_far(shared: Entries) -> int:
    """What tells one step's random probes from another's."""
    return shared["burnin_steps"] + shared["step"]


def warn_of_skip(cause: str) -> None:
    """Tell that a step was skipped."""
    message = (
        f"K-FAC skipped a step whose {cause} was not finite. If this goes on, check the data or raise the damping."
    )
    warnings.warn(message, stacklevel=3)


def as_tensors(stats: Mapping[str, Any]) -> dict[str, Any]:
    """The statistics as users get them, with real numbers as tensors."""
    return {
        name: torch.scalar_tensor(value, dtype=torch.float64, device="cpu") if isinstance(value, float) else value
        for name, value in stats.items()
    }


def mean_gradients(ranks: Ranks, grads: Tensors, likes: Mapping[str, Tensor]) -> Tensors:
    """The mean over the ranks. A gradient that only some have is zero on the others."""
    if ranks.size == 1:
        return grads
    shares = ranks.mean([key in grads for key in likes], next(iter(likes.values())).device)
    means = {
        key: widen(grads[key]) / ranks.size if key in grads else torch.zeros_like(like)
        for (key, like), share in zip(likes.items(), shares, strict=True)
        if share
    }
    ranks.sum_(list(means.values()))
    return means
