"""`trace` and `ema`. Neither negates, nor applies a learning rate."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchlopt._checks import check_decay, check_finite
from torchlopt._precision import WORKING_DTYPES, widen, working_dtype
from torchlopt._tree import Tree, tree_map
from torchlopt.transform.base import Transform, in_place_too, picklable
from torchlopt.transform.pieces import Piece
from torchlopt.transform.rules import add_momentum_, share_seen
from torchlopt.transform.schedules import new_counter


class TraceState(NamedTuple):
    """The decaying sum."""

    trace: Tree


class EmaState(NamedTuple):
    """The number of steps, and the average, which is never stored debiased."""

    count: Tensor  # type: ignore[assignment]
    ema: Tree


@picklable
def trace(decay: float, nesterov: bool = False, accumulator_dtype: torch.dtype | None = None) -> Transform:
    """Momentum as a decaying sum.

        trace <- g + decay * trace                       (trace starts at 0)
        out    = trace                                   (Nesterov: g + decay * trace)

    Args:
        decay: Share of `trace` kept at each step, in [0, 1].
        nesterov: Look one step of momentum ahead.
        accumulator_dtype: Only the stored copy is rounded to it. By default float32 or wider.
    """
    check_finite("decay", decay)
    if not 0 <= decay <= 1:
        raise ValueError(f"decay must be in [0, 1], got {decay!r}.")
    check_accumulator_dtype(accumulator_dtype)

    def update(updates: Tree, state: TraceState, params: Tree = None) -> tuple[Tree, TraceState]:
        def add_to(trace: Tree) -> Tree:
            return tree_map(lambda g, t: widen(g) + decay * widen(t), updates, trace)

        summed = add_to(state.trace)
        return add_to(summed) if nesterov else summed, TraceState(stored_like(summed, state.trace))

    def update_(pieces: Iterable[Piece], state: TraceState, params: Tree) -> Iterator[Piece]:
        for piece in pieces:
            add_momentum_(piece, state.trace, decay, nesterov)
            yield piece

    transform = Transform(lambda params: TraceState(accumulators(params, accumulator_dtype)), update, name="trace")
    return in_place_too(transform, update_)


@picklable
def ema(decay: float, debias: bool = True, accumulator_dtype: torch.dtype | None = None) -> Transform:
    """An exponential moving average.

        ema <- decay * ema + (1 - decay) * g             (ema starts at 0)
        out  = ema / (1 - decay**count)                  (without debiasing: ema)

    Args:
        decay: Share of `ema` kept at each step, in [0, 1).
        debias: Correct for the start at zero.
        accumulator_dtype: Only the stored copy is rounded to it. By default float32 or wider.
    """
    check_decay("decay", decay)
    check_accumulator_dtype(accumulator_dtype)

    def init(params: Tree) -> EmaState:
        return EmaState(new_counter(params, torch.int32), accumulators(params, accumulator_dtype))

    def update(updates: Tree, state: EmaState, params: Tree = None) -> tuple[Tree, EmaState]:
        average = tree_map(lambda g, e: decay * widen(e) + (1 - decay) * widen(g), updates, state.ema)
        count = incremented(state.count)
        out = tree_map(lambda e: e / share_seen(decay, count, e.dtype).to(e.device), average) if debias else average
        return out, EmaState(count, stored_like(average, state.ema))

    def update_(pieces: Iterable[Piece], state: EmaState, params: Tree) -> Iterator[Piece]:
        count = incremented(state.count)
        for piece in pieces:
            average = piece.layout.select(state.ema)
            torch._foreach_lerp_(average, piece.widened(), 1 - decay)
            piece.assign(average)
            if debias:
                piece.scale_(1 / share_seen(decay, count, piece.layout.working_dtype))
            yield piece
        state.count.copy_(count)

    return in_place_too(Transform(init, update, name="ema"), update_)


def check_accumulator_dtype(dtype: torch.dtype | None) -> None:
    """Refuse a dtype that cannot hold a gradient."""
    if dtype not in (None, *WORKING_DTYPES):
        raise ValueError(f"accumulator_dtype must be None or a floating-point torch.dtype, got {dtype!r}.")


def accumulators(params: Tree, dtype: torch.dtype | None) -> Tree:
    """Zeros shaped like `params`."""
    return tree_map(lambda p: torch.zeros_like(p, dtype=dtype or working_dtype(p)), params)


def stored_like(new: Tree, old: Tree) -> Tree:
    """`new` in the dtypes of `old`."""
    return tree_map(lambda value, template: value.to(template.dtype), new, old)


def incremented(count: Tensor) -> Tensor:
    """`count + 1`, which stops at the dtype's largest value and does not wrap."""
    return count + (count < torch.iinfo(count.dtype).max)
