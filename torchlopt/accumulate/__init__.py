"""Transforms that gather updates over steps: momentum, moving averages and gradient accumulation."""

from torchlopt.accumulate.averages import EmaState, TraceState, ema, trace
from torchlopt.accumulate.multi_steps import MultiSteps, MultiStepsState
from torchlopt.accumulate.skip import skip_large_updates, skip_not_finite

__all__ = [
    "EmaState",
    "MultiSteps",
    "MultiStepsState",
    "TraceState",
    "ema",
    "skip_large_updates",
    "skip_not_finite",
    "trace",
]
