"""What `MultiSteps` tells an inner optimizer that wants more than the gradients."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

from torchlopt._distributed import Ranks
from torchlopt.optim.state import SplitState


@runtime_checkable
class FollowsWindows(Protocol):
    """An optimizer that accumulates something of its own beside the gradients, as `KFAC` does its curvature."""

    def _start_windows(self, ranks: Callable[[], Ranks]) -> None:
        """Prepare to be wrapped, or raise `ValueError`. `ranks()` gives the processes that share a window."""

    def _end_micro_batch(self, weight: float) -> None:
        """Count what was gathered since the last call, or drop it at a weight of 0."""

    def _close_window(self, factor: float) -> None:
        """Expect a step, on a gradient that is `factor` times the window's mean."""

    def _clear_window(self) -> None:
        """Start the next window."""

    def _loading(self, state_dict: dict[str, Any]) -> AbstractContextManager[None]:
        """In here, `_saved_window` has the form that it had where `state_dict` was saved."""

    def _saved_window(self) -> SplitState:
        """The open window, as entries whose names and shapes never change."""

    def _load_window(self, saved: SplitState) -> None:
        """Undo `_saved_window`."""
