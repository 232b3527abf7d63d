"""Small tensors that launch the same programs as a model's, for the check at first use."""

import functools
import itertools
import math
from typing import Any

from torchlopt.learned.helm.cuda.tables import SMALL_BLOCK, SPAN
from torchlopt.learned.helm.geometry import BLOCK, Geometry, Kind, geometry_of
from torchlopt.learned.kernels.interface import Sample
from torchlopt.learned.rule import Shape
from torchlopt.learned.tensorwise import Marks

# An odd side and an aligned one past each length at which the programs change.
_SIDES = 1, 7, 8, 39, 40, 71, 72, 131, 160, 515, 544, 2563, 2568, SPAN * BLOCK + 3, SPAN * BLOCK + 8
_MARKS = {Kind.TABLE: ("embedding",), Kind.TALL: ("output",)}


def shrink(whole: Sample, geometry: Geometry, is_sharded: bool) -> list[Sample]:
    """For one tensor. Strides reach the programs as data, so they count only as misalignment."""
    like = whole._replace(axis_order=None, is_misaligned=whole.is_misaligned or whole.axis_order is not None)
    like, geometries = like._replace(packing=geometry.packing), [geometry]
    if is_sharded and geometry.kind >= Kind.TALL:
        # Ranks join their sums of products as the spans of a long matrix do.
        geometries.append(geometry._replace(rows=_SIDES[-1], columns=min(geometry.columns, BLOCK)))
    if geometry.kind is Kind.TALL:
        geometries.append(geometry._replace(kind=Kind.TABLE))
    samples = []
    for each in geometries:
        dense = like._replace(shape=_smallest_like(each), marks=_MARKS.get(each.kind, ()), is_sparse=False)
        samples.append(dense)
        if whole.is_sparse and each.kind is Kind.TABLE:
            samples.append(dense._replace(grad_dtype=whole.dtype, is_sparse=True))
    return samples


@functools.lru_cache(maxsize=4096)
def _smallest_like(geometry: Geometry) -> Shape:
    marks = Marks(False, geometry.kind is Kind.TABLE, geometry.kind is Kind.TALL, packing=geometry.packing)
    # Its own sides come last: below 7, the roots of a long side would amplify the rounding of products too much.
    sides = [*sorted(itertools.product(_SIDES[1:], _SIDES), key=math.prod), (geometry.rows, geometry.columns)]
    # A third axis keeps a long matrix from being taken for a tall one.
    shapes = ((*each, 1) if geometry.kind is Kind.MATRIX else each for each in sides)
    return next(shape for shape in shapes if _variant(geometry_of(shape, marks)) == _variant(geometry))


def _variant(geometry: Geometry) -> tuple[Any, ...]:
    """All by which tables.py chooses a tensor's programs, and whether it has several tiles."""
    kind, _, rows, columns, _ = geometry
    factors = [(columns, rows), (rows, columns)][: max(kind - Kind.TABLE, 0)]
    is_wide = [(min(side, geometry.block) > SMALL_BLOCK, other > SPAN * geometry.block) for side, other in factors]
    widths = geometry.widths[::-1][: len(factors)]
    is_aligned = columns % 8 == 0 and all(width % 4 == 0 for width in (geometry.sample, *widths))
    blocks, joined = {each for each, _ in is_wide}, {each for each, is_joined in is_wide if is_joined}
    return kind, is_aligned, blocks, joined, [columns > each for each in (1, SMALL_BLOCK, BLOCK)], rows > BLOCK
