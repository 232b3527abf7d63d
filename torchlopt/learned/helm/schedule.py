"""The part of the step size that all tensors share: slowly falling with age, and then linearly to the planned end."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

NEVER = 2**62
_OPEN_WARMUP, _LONGEST_WARMUP = 8.0, 100.0


class Schedule(NamedTuple):
    """The model's state.

    Attributes:
        num_steps: As it was given, or 0.
        begin, end: From the one count to the other, the level is `slope` times the steps that remain.
        warmup: A tensor's step grows over this many of its first steps.
    """

    num_steps: Tensor
    begin: Tensor
    end: Tensor
    slope: Tensor
    warmup: Tensor


def first_schedule(num_steps: Any, like: Tensor) -> Schedule:
    """A `num_steps` of None or 0 leaves the end open."""
    given = torch.as_tensor(0 if num_steps is None else num_steps, device=like.device).long()
    is_open, length = given == 0, given.clamp_min(1).to(like.dtype)
    return Schedule(
        given.clone(),
        is_open * NEVER,
        torch.where(is_open, NEVER, given),
        peak_level(length) / length,
        torch.where(is_open, _OPEN_WARMUP, (0.05 * length).clamp(1, _LONGEST_WARMUP)),
    )


def finishing_in(schedule: Schedule, count: Tensor, steps: Tensor | int) -> Schedule:
    """Fall from the present level, or from that of a run which was always to end there, if that is higher."""
    fresh = first_schedule(count + steps, schedule.slope)
    slope = torch.maximum(fresh.slope, level(schedule, count) / (fresh.end - count).clamp_min(1))
    is_unchanged, has_begun = schedule.end == fresh.end, count > 0
    return schedule._replace(
        begin=count.clone(),
        end=fresh.end,
        slope=torch.where(has_begun, torch.where(is_unchanged, schedule.slope, slope), fresh.slope),
        warmup=torch.where(has_begun, torch.minimum(schedule.warmup, fresh.warmup), fresh.warmup),
    )


def level(schedule: Schedule, count: Tensor) -> Tensor:
    """It is 1 at the start of a run of 1,000 steps. Past the end it stays near 0."""
    dtype = schedule.slope.dtype
    end = schedule.end.to(dtype)
    remaining = (schedule.end - count).to(dtype)
    falling = torch.where(count < schedule.end, schedule.slope * remaining, peak_level(end) / end)
    return torch.where(count < schedule.begin, open_level(count.to(dtype)), falling)


def open_level(count: Tensor) -> Tensor:
    """While no end is in sight."""
    return 0.6 * peak_level(_guessed_length(count))


def expected_length(schedule: Schedule, count: Tensor) -> Tensor:
    """The planned one, or else a guess."""
    dtype = schedule.slope.dtype
    return torch.where(schedule.end < NEVER, schedule.end.to(dtype), _guessed_length(count.to(dtype)))


def _guessed_length(count: Tensor) -> Tensor:
    """A run with no end in sight is taken to be about half done."""
    return 2 * count + 40


def peak_level(length: Tensor) -> Tensor:
    """Where a run of this length starts."""
    return (length / 1000) ** -0.25
