"""What passes between the learner, the workers, the estimators and the steps."""

from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from torchlopt._tree import Tree

Metrics: TypeAlias = dict[str, Any]
# A pytree of tensors, which a checkpoint can hold.
GradientEstimatorState: TypeAlias = Any


class OuterState(NamedTuple):
    """What schedules may know of meta-training."""

    outer_iteration: int


class WorkerWeights(NamedTuple):
    """What a worker needs from the learner. `frozen` names the parts of theta that get no noise and no gradient."""

    theta: Tree
    theta_model_state: Tree = None
    outer_state: OuterState = OuterState(0)
    frozen: tuple[str, ...] = ()


class TruncatedUnrollOut(NamedTuple):
    """The result of one inner step. `is_done` marks an episode's last step, and `mask` whether the loss counts."""

    loss: Tensor
    is_done: Any
    task_param: Tree
    iteration: Any
    mask: Any


class UnrollInfo(NamedTuple):
    """A window as the + particles saw it, with leading axes (steps, slots)."""

    loss: Tensor
    iteration: Tensor
    task_param: Tree
    is_done: Tensor


class GradientEstimatorOut(NamedTuple):
    """One estimate. `weight` is 0 if every slot diverged, and the gradient means nothing."""

    mean_loss: Tensor
    grad: Tree
    unroll_state: GradientEstimatorState
    unroll_info: UnrollInfo | None = None
    weight: float = 1


class AggregatedGradient(NamedTuple):
    """The mean of `weight` estimates."""

    theta_grads: Tree
    theta_model_state: Tree
    mean_loss: Tensor
    weight: float = 1


class WorkerComputeOut(NamedTuple):
    """What `gradient_worker_compute` returns."""

    to_put: AggregatedGradient
    unroll_states: list[GradientEstimatorState]
    metrics: Metrics
    event_info: list[dict[str, Any]]


class GradientLearnerState(NamedTuple):
    """`skipped_in_a_row` counts the latest outer steps that had no usable gradient."""

    theta_opt_state: Tree
    theta: Tree
    outer_iteration: int
    skipped_in_a_row: int = 0


class SingleMachineState(NamedTuple):
    """All that a run carries from one outer step to the next."""

    gradient_learner_state: GradientLearnerState
    gradient_estimator_states: list[GradientEstimatorState]
