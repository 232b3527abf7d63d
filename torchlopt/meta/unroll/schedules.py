"""How long episodes are."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Generator

from torchlopt._checks import check_count
from torchlopt._random import draw_seed, stream
from torchlopt.meta.records import OuterState


class TruncationState(NamedTuple):
    """The length of the episode in progress."""

    length: int


class TruncationSchedule(ABC):
    """Draws the length of each episode, which the rule receives as `num_steps`."""

    @abstractmethod
    def init(self, key: Generator, outer_state: OuterState | None) -> TruncationState:
        """Draw a length."""

    def next_state(
        self, state: TruncationState, step: int, key: Generator, outer_state: OuterState | None
    ) -> tuple[TruncationState, bool]:
        """Whether the episode is done after `step` steps, and the state, with a new length if so.

        `VectorizedLOptTruncatedStep` asks an override of this about each slot after each step.
        """
        is_done = bool(step >= state.length)
        return (self.init(key, outer_state) if is_done else state), is_done


def overrides_next_state(schedule: TruncationSchedule) -> bool:
    """Whether an episode may end elsewhere than at the length that `init` drew."""
    method = getattr(schedule, "next_state", None)
    return method is not None and getattr(method, "__func__", None) is not TruncationSchedule.next_state


class ConstantTruncationSchedule(TruncationSchedule):
    """Every episode has `total_length` steps."""

    def __init__(self, total_length: int) -> None:
        check_count("total_length", total_length)
        self.total_length = total_length

    def init(self, key: Generator, outer_state: OuterState | None) -> TruncationState:
        """The fixed length."""
        return TruncationState(self.total_length)


class LogUniformLengthSchedule(TruncationSchedule):
    """Lengths of `floor(exp(U(ln min_length, ln max_length)))`.

    Either bound may be a function of the outer iteration.
    """

    def __init__(self, min_length: int | Callable[[int], int], max_length: int | Callable[[int], int]) -> None:
        self.min_length, self.max_length = min_length, max_length
        self._bounds(0)

    def init(self, key: Generator, outer_state: OuterState | None) -> TruncationState:
        """Draw a length."""
        low, high = self._bounds(0 if outer_state is None else outer_state.outer_iteration)
        # Drawn on the host, since some devices have no float64.
        host_key = key if key.device.type == "cpu" else stream(draw_seed(key))
        share = float(torch.rand((), dtype=torch.float64, generator=host_key, device="cpu"))
        return TruncationState(math.floor(low * (high / low) ** share))

    def _bounds(self, iteration: int) -> tuple[int, int]:
        low, high = (
            int(bound(iteration)) if callable(bound) else bound for bound in (self.min_length, self.max_length)
        )
        check_count("min_length", low)
        check_count("max_length", high, minimum=low)
        return low, high


class NeverEndingTruncationSchedule(TruncationSchedule):
    """Episodes have no end. The estimators that draw their own lengths need this of their step."""

    def init(self, key: Generator, outer_state: OuterState | None) -> TruncationState:
        """A length that no run reaches."""
        return TruncationState(2**62)
