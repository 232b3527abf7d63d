"""Launching the Triton kernels: a fixed number of launches for any number of tensors, and no wait for the device."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple, Self

import numpy as np
import torch
import triton
from torch import Tensor

from torchlopt.learned.rules.elementwise.cuda import programs
from torchlopt.learned.rules.elementwise.operands import UNFACTORED, Geometry, Operand
from torchlopt.learned.rules.elementwise.passes import MOMENTS, Passes
from torchlopt.learned.rules.features import Kind
from torchlopt.learned.rules.layers import NetworkShape

# Wider layers do not fit in a program's shared memory.
MAX_HIDDEN_SIZE = 64


class _Schedule(NamedTuple):
    """What depends on shapes alone. A job is one slice of one particle's tensor; a task is a (job, part) pair."""

    jobs: Tensor
    tiles: Tensor
    sides: Tensor
    means: Tensor
    mean_count: int


class TritonPasses(Passes):
    """The three passes on a GPU. All sums have a fixed order, so a step gives the same bits each time."""

    def __enter__(self) -> Self:
        device = self._decays.device
        self._contexts = ExitStack()
        if device.type == "cuda":
            self._contexts.enter_context(torch.cuda.device(device))
        self._schedule = _schedule(tuple(operand.geometry for operand in self._operands), self._particles, device)
        self._tensors = _uploaded(np.array([_record(operand) for operand in self._operands], dtype=np.int64), device)
        self._means = torch.empty(self._schedule.mean_count + 1, dtype=torch.float32, device=device)
        self._taken = torch.ones((), dtype=torch.int32, device=device)
        self._tables = self._tensors, self._schedule.jobs
        return self

    def __exit__(self, *_: object) -> None:
        self._contexts.close()

    def sum_squares(self) -> Tensor:
        schedule, finite = self._schedule, torch.ones_like(self._taken)
        programs.check_gradients[(len(schedule.tiles),)](*self._tables, schedule.tiles, finite)
        if len(schedule.sides):
            programs.sum_side[(len(schedule.sides),)](
                *self._tables, schedule.sides, self.sums, self._features.grad_clip
            )
        return finite.bool()

    def accumulate(self, taken: Tensor | bool) -> None:
        schedule, features = self._schedule, self._features
        if isinstance(taken, Tensor):
            self._taken = taken.int()
        if len(schedule.sides):
            programs.advance_side[(len(schedule.sides),)](
                *self._tables, schedule.sides, self.sums, self._decays, self._taken
            )
            programs.average_side[(len(schedule.means),)](*self._tables, schedule.means, self._means)
        partials = torch.zeros(len(schedule.tiles), MOMENTS, dtype=torch.float64, device=self._decays.device)
        programs.accumulate[(len(schedule.tiles),)](*self._element_arguments(), partials, KIND=int(features.kind))
        programs.join_tiles[(len(schedule.jobs),)](schedule.jobs, partials, self.moments)

    def _apply(self, networks: Tensor, gains: Tensor) -> None:
        programs.apply[(len(self._schedule.tiles),)](
            *self._element_arguments(),
            *(self.moments, self._features.norm_eps, self._shape.exp_mult),
            *(networks, networks.stride(0), networks.stride(1), gains, gains.stride(0), gains.stride(1)),
            **network_constants(self._features.kind, self._shape),
        )

    def _element_arguments(self) -> tuple[object, ...]:
        features = self._features
        return (
            *self._tables,
            self._schedule.tiles,
            self._decays,
            self._means,
            self._taken,
            features.grad_clip,
            features.rms_eps,
        )


def network_constants(kind: Kind, shape: NetworkShape) -> dict[str, int]:
    """What the third pass is compiled for. Shapes of tensors are not among them, so it is compiled once."""
    if shape.hidden_size > MAX_HIDDEN_SIZE:
        raise ValueError(f"The hidden size is {shape.hidden_size}, and the kernel's limit is {MAX_HIDDEN_SIZE}.")
    width = triton.next_power_of_2(max(shape.hidden_size, 2))
    block = max(64, min(256, 2048 // width))
    return {
        "KIND": int(kind),
        "HIDDEN": shape.hidden_size,
        "LAYERS": shape.hidden_layers,
        "WIDTH": width,
        "BLOCK": block,
    }


def _record(operand: Operand) -> list[int]:
    """A row of the table of tensors. Only this table changes from step to step."""
    settings = np.array([operand.lr, operand.weight_decay], dtype=np.float32).view(np.int32).tolist()
    return [*operand.addresses, *operand.storage, *settings]


def _uploaded(table: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(table))
    # A copy from ordinary memory would wait for everything queued before it.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@functools.lru_cache(maxsize=16)
def _schedule(geometries: Sequence[Geometry], particles: int, device: torch.device) -> _Schedule:
    jobs, counts, sums, means, tiles = [], [], 0, 0, 0
    for tensor, geometry in enumerate(geometries):
        factoring, slices, outer, x, middle, y, inner, whole_x, whole_y = geometry
        around = 0 if factoring == UNFACTORED else outer * middle * inner
        tile_count = triton.cdiv(outer * x * middle * y * inner, programs.TILE.value)
        side_parts, mean_parts = (triton.cdiv(size, programs.ENTRIES.value) for size in (around * y, around))
        for piece in range(particles * slices):
            shape = factoring, outer, x, middle, y, inner, whole_x, whole_y
            jobs.append((tensor, piece, piece // slices, *shape, sums, means, tiles, tile_count))
            counts.append((tile_count, side_parts + triton.cdiv(around * x, programs.ENTRIES.value), mean_parts))
            sums, means, tiles = sums + geometry.sum_count, means + 3 * around, tiles + tile_count
    tables = np.array(jobs, dtype=np.int64), *(_tasks(column) for column in np.array(counts).T)
    return _Schedule(*(_uploaded(table, device) for table in tables), means)  # type: ignore[arg-type, call-arg]


def _tasks(counts: np.ndarray) -> np.ndarray:
    jobs = np.repeat(np.arange(len(counts)), counts)
    return np.stack([jobs, np.arange(len(jobs)) - (np.cumsum(counts) - counts)[jobs]], 1).astype(np.int32)
