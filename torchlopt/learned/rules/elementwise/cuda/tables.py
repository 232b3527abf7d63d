"""The tables that the programs read, and the launches that cover all tensors. They are made once, at binding."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from torchlopt.learned.kernels.tensor_table import Tasks, number_tasks, upload
from torchlopt.learned.rules.elementwise.cuda import sides, tiles
from torchlopt.learned.rules.elementwise.operands import UNFACTORED, Geometry, Operand

Constants = tuple[tuple[str, int], ...]


class Job(NamedTuple):
    """One slice of one particle's tensor. The fields are in the order of the columns in tiles.py."""

    tensor: int
    particle: int
    first: int
    size: int
    step_row: int
    momentum: int
    rms: int
    over_x: int
    over_y: int
    factoring: int
    slabs: int
    rows: int
    middle: int
    columns: int
    inner: int
    whole_x: int
    whole_y: int
    width: int
    sums: int
    parts_x: int
    parts_y: int
    means: int
    first_tile: int
    tile_count: int


class Tables:
    """Jobs that need the same constants share a launch, so the launches do not grow with the number of tensors.

    Attributes:
        launches: For each kind of work, the tasks of each set of constants.
        sum_count, mean_count, tile_count: The room that the programs need.
    """

    def __init__(self, operands: Sequence[Operand], particles: int, momenta: int, device: torch.device) -> None:
        self.jobs: list[Job] = []
        self.sum_count = self.mean_count = self.tile_count = 0
        self._work: dict[tuple[str, Constants], dict[int, int]] = defaultdict(dict)
        for tensor, operand in enumerate(operands):
            for piece in range(particles * operand.geometry.slices):
                self._add(tensor, operand, piece, momenta)
        self.table = upload(self.jobs, device)
        self.launches: dict[str, list[tuple[Tasks, dict[str, int]]]] = defaultdict(list)
        for (kind, constants), parts in self._work.items():
            self.launches[kind].append((number_tasks(list(parts), list(parts.values()), device), dict(constants)))

    def _add(self, tensor: int, operand: Operand, piece: int, momenta: int) -> None:
        geometry = operand.geometry
        factoring, slices, outer, x, middle, y, inner, whole_x, whole_y = geometry
        slabs, size, is_factored = outer * middle, outer * x * middle * y * inner, factoring != UNFACTORED
        rows, columns, width = _rows_and_columns(geometry)
        size_x, size_y, lines = (slabs * columns, slabs * x * inner, 3 * slabs * inner) if is_factored else (size, 0, 0)
        bands, strips = cdiv(rows, sides.BAND.value), cdiv(columns, sides.STRIP.value)
        parts_x, parts_y = bands, strips if inner == 1 else 1
        before, after = (max(parts_x - 1, 0) * size_x, size_x + max(parts_y, 1) * size_y) if is_factored else (0, 0)
        tile_count = slabs * cdiv(rows, tiles.TILE.value // width) * cdiv(columns, width)
        lengths = momenta * size, size, 3 * size_x, 3 * size_y
        state = [
            address and address + 4 * piece * length for address, length in zip(operand.state, lengths, strict=True)
        ]
        is_aligned = operand.is_aligned and not (size % 4 or columns % 4 or any(address % 16 for address in state[:3]))
        form = (tiles.FLAT if not is_factored else tiles.MATRIX if inner == 1 else tiles.PERIODIC).value
        param, grad, aligned = ("PARAM", operand.storage[0]), ("GRAD", operand.storage[1]), ("ALIGNED", is_aligned)
        work = {
            ("squares", (grad, aligned)): slabs * bands * strips,
            ("periods", (grad,)): cdiv(size_y, sides.ENTRIES.value) if inner > 1 else 0,
            ("sides", ()): sum(cdiv(each, sides.ENTRIES.value) for each in (size_x, size_y)) if is_factored else 0,
            ("means", ()): cdiv(lines, sides.LINES.value) if size else 0,
            ("tiles", (param, grad, aligned, ("FORM", form))): tile_count,
        }
        for launch, parts in work.items():
            if parts:
                self._work[launch][len(self.jobs)] = parts
        self.jobs.append(
            Job._make(
                (tensor, piece // slices, piece * size, size, operand.row, *state)
                + (factoring, slabs, rows, middle, columns, inner, whole_x, whole_y, width)
                + (self.sum_count + before, parts_x, parts_y, self.mean_count, self.tile_count, tile_count)
            )
        )
        self.sum_count += before + after
        self.mean_count += lines
        self.tile_count += tile_count


def _rows_and_columns(geometry: Geometry) -> tuple[int, int, int]:
    """Of a slab, and the width of its tiles. A warp reads 128 columns at once, and a block 512."""
    columns = geometry.y * geometry.inner
    if geometry.factoring == UNFACTORED:
        return cdiv(columns, 128), 128, 128
    return geometry.x, columns, min(next_power_of_2(max(columns, 4)), 128 if geometry.x >= 4 else 512)
