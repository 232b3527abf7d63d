"""Adapters for trainers. They hand the loss to the rules that read it, and the run's length to `Helm` and `KFAC`."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from torchlopt.learned.helm.length import PlansRun
from torchlopt.learned.helm.optimizer import Helm

__all__ = ["observe_loss", "step_sizes"]


def observe_loss(optimizer: Any, loss: Tensor | float) -> None:
    """Hand `loss` to a torchlopt optimizer, also behind Accelerate's wrapper. Any other optimizer is left alone."""
    if hasattr(optimizer := _unwrapped(optimizer), "observe_loss"):
        optimizer.observe_loss(loss)


def step_sizes(optimizer: Any) -> dict[str, float]:
    """For a logger: the median, least and largest of the step sizes that Helm last chose for its tensors.

    It is empty before the first step, and for any other optimizer. It waits for the device.
    """
    if not (sizes := [each["step_size"] for helm in _helms([optimizer]) for each in helm.stats.values()]):
        return {}
    return {"step_size": statistics.median(sizes), "step_size_min": min(sizes), "step_size_max": max(sizes)}


def _helms(optimizers: Sequence[Any]) -> list[Helm]:
    return [each for each in map(_innermost, optimizers) if isinstance(each, Helm)]


def _planners(optimizers: Sequence[Any]) -> list[PlansRun]:
    """Those that can be told the length of the run, and its epochs."""
    return [each for each in map(_innermost, optimizers) if isinstance(each, PlansRun) and each._plans_run()]


@contextmanager
def _averaged(optimizers: Sequence[Any]) -> Iterator[None]:
    """`averaged()` of each Helm that keeps an average. A model that holds it already goes on doing so."""
    with ExitStack() as blocks:
        for helm in _helms(optimizers):
            if helm._average is not None and not helm._average.is_swapped:
                blocks.enter_context(helm.averaged())
        yield


def _unwrapped(optimizer: Any) -> Any:
    while not hasattr(optimizer, "observe_loss") and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _innermost(optimizer: Any) -> Any:
    """Also from inside `MultiSteps`."""
    return getattr(optimizer := _unwrapped(optimizer), "inner_opt", optimizer)


def _check_coverage(optimizers: Sequence[Any], model: nn.Module) -> None:
    """Refuse a run in which our optimizers would leave out parameters that were added after they were built."""
    optimizers = list(map(_innermost, optimizers))
    if not (ours := [each for each in optimizers if hasattr(each, "_whole_model")]):
        return
    held = {param for each in optimizers for group in each.param_groups for param in group["params"]}
    trainable = {param: name for name, param in model.named_parameters() if param.requires_grad}
    # An optimizer that was given some of the parameters is meant to leave out the others.
    wanted = {param for each in ours if (whole := each._whole_model()) is not None for param in whole.parameters()}
    trains_nothing = not any(param.requires_grad for param in held)
    if missing := [
        name for param, name in trainable.items() if param not in held and (trains_nothing or param in wanted)
    ]:
        raise ValueError(
            f"The optimizer lacks {len(missing)} trainable parameters, such as {missing[0]!r}, so they would not "
            "train. Build it after the adapters are added, or have the trainer build it: "
            "use_helm(trainer), optimizer_cls_and_kwargs=, or Lightning's configure_optimizers."
        )
