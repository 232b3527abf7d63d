"""The input patches of a convolution of any rank, and their Gram matrix."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchlopt.linalg import gram, product

# Below this width, products of strips are too thin to run at speed.
_MIN_STRIP_WIDTH = 16


class ConvGeometry(NamedTuple):
    """How a kernel slides, by spatial axis. `padding` holds the zeros before and after."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int

    @classmethod
    def of(
        cls,
        weight: Tensor,
        stride: int | Sequence[int] = 1,
        padding: int | str | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> "ConvGeometry":
        """From the arguments of `F.conv2d` and its kin."""
        kernel = tuple(weight.shape[2:])

        def by_axis(value: int | Sequence[int]) -> tuple[int, ...]:
            values = tuple(value) if isinstance(value, Sequence) else (value,)
            return values * (len(kernel) // len(values))

        if isinstance(padding, str):
            totals = [d * (k - 1) * (padding == "same") for k, d in zip(kernel, by_axis(dilation), strict=True)]
        else:
            totals = [2 * side for side in by_axis(padding)]
        return cls(kernel, by_axis(stride), tuple((n // 2, n - n // 2) for n in totals), by_axis(dilation), groups)

    def batched(self, images: Tensor) -> Tensor:
        """`images`, with an axis of examples if they came without."""
        return images if images.ndim == len(self.kernel) + 2 else images.unsqueeze(0)


def patches(images: Tensor, geometry: ConvGeometry) -> Tensor:
    """Shape (examples * positions, groups, inputs), with inputs ordered like `weight.flatten(1)`."""
    rows = _rows(images, geometry)
    return rows.unflatten(-1, (math.prod(geometry.kernel), -1)).mT.flatten(-2)


def patch_columns(images: Tensor, geometry: ConvGeometry, appended: int | None) -> Tensor:
    """`patches` as (examples, groups, inputs, positions), in one copy. They end in `appended`, unless it is None."""
    axes = len(geometry.kernel)
    unfolded = _unfolded(_padded_planes(images, geometry), geometry, range(axes))
    unfolded = unfolded.movedim(tuple(range(1, axes + 1)), tuple(range(-axes, 0)))
    unfolded = unfolded.unflatten(1, (geometry.groups, -1))
    width, positions = unfolded.shape[2:-axes].numel(), unfolded.shape[-axes:].numel()
    columns = images.new_empty(len(images), geometry.groups, width + (appended is not None), positions)
    columns[:, :, :width].view(unfolded.shape).copy_(unfolded)
    columns[:, :, width:] = appended or 0
    return columns


def patch_moments(images: Tensor, geometry: ConvGeometry) -> tuple[Tensor, Tensor]:
    """The sums over all patches of a a^T and of a, for each group."""
    strip_width = images.shape[1] * math.prod(geometry.kernel[1:])
    if geometry.groups == 1 and geometry.stride[0] == 1 and geometry.kernel[0] > 1 and strip_width >= _MIN_STRIP_WIDTH:
        products, sums = _moments_by_strips(images, geometry)
    else:
        rows = _rows(images, geometry)
        products, sums = gram(rows.transpose(0, 1)), rows.sum(0)
    groups, width = sums.shape
    taps = math.prod(geometry.kernel)
    products = products.view(groups, taps, width // taps, taps, width // taps).permute(0, 2, 1, 4, 3)
    return products.reshape(groups, width, width), sums.view(groups, taps, -1).mT.reshape(groups, width)


def pixels_read(positions: Tensor, geometry: ConvGeometry, size: Sequence[int]) -> Tensor:
    """Which pixels of images of `size` the marked output positions read. Both masks have one channel."""
    for axis, (length, (before, after)) in enumerate(zip(size, geometry.padding, strict=True)):
        marked, stride = positions.movedim(axis + 2, 0), geometry.stride[axis]
        padded = marked.new_zeros(before + length + after, *marked.shape[1:])
        for tap in range(geometry.kernel[axis]):
            padded[tap * geometry.dilation[axis] :: stride][: len(marked)] |= marked
        positions = padded[before : before + length].movedim(0, axis + 2)
    return positions


def positions_reading(pixels: Tensor, geometry: ConvGeometry) -> Tensor:
    """Which output positions read a marked pixel. The mask has one channel."""
    for axis, sides in enumerate(geometry.padding):
        padded = F.pad(pixels.movedim(axis + 2, 0), (0, 0) * (pixels.ndim - 1) + sides)
        span = geometry.dilation[axis] * (geometry.kernel[axis] - 1) + 1
        taps = padded.unfold(0, span, geometry.stride[axis])[..., :: geometry.dilation[axis]]
        pixels = functools.reduce(torch.logical_or, taps.unbind(-1)).movedim(0, axis + 2)
    return pixels


def _rows(images: Tensor, geometry: ConvGeometry) -> Tensor:
    """The patches with channels last, which copies several times as fast as the weight's order."""
    axes = len(geometry.kernel)
    unfolded = _unfolded(_padded(images, geometry), geometry, range(axes)).unflatten(axes + 1, (geometry.groups, -1))
    return unfolded.movedim(axes + 2, -1).flatten(axes + 2).flatten(0, axes)


def _moments_by_strips(images: Tensor, geometry: ConvGeometry) -> tuple[Tensor, Tensor]:
    """Unfold all axes but the first. Taps along that one see the same image rows, shifted, so they share products.

    For a kernel of height k, this is 1/k of the arithmetic and of the memory.
    """
    axes, taps, dilation = len(geometry.kernel), geometry.kernel[0], geometry.dilation[0]
    unfolded = _unfolded(_padded_planes(images, geometry), geometry, range(1, axes))
    # By image row, the other axes' taps and the channels against the examples and the other axes' positions.
    order = 1, *range(axes + 2, 2 * axes + 1), axes + 1, 0, *range(2, axes + 1)
    strips = unfolded.permute(order).contiguous().flatten(axes + 1).flatten(1, axes)
    height, width, _ = strips.shape
    positions, (before, after) = height - dilation * (taps - 1), geometry.padding[0]
    products = strips.new_empty(taps, width, taps, width)
    for gap in range(taps):
        first, last, shift = before, height - after - gap * dilation, gap * dilation
        by_row = product(strips[first : max(first, last)], strips[first + shift : max(first, last) + shift].mT)
        for tap in range(taps - gap):
            start = tap * dilation - first
            block = by_row[max(start, 0) : max(start + positions, 0)].sum(0)
            products[tap, :, tap + gap], products[tap + gap, :, tap] = block, block.T
    row_sums = strips.sum(2)
    sums = torch.cat([row_sums[tap * dilation :][:positions].sum(0) for tap in range(taps)])
    return products.view(1, taps * width, taps * width), sums.unsqueeze(0)


def _padded(images: Tensor, geometry: ConvGeometry) -> Tensor:
    last = images.movedim(1, -1)
    if not any(map(any, geometry.padding)):
        return last.contiguous()
    axes = list(zip(images.shape[2:], geometry.padding, strict=True))
    padded = last.new_zeros(len(last), *(size + sum(sides) for size, sides in axes), last.shape[-1])
    padded[:, *(slice(before, before + size) for size, (before, _) in axes)] = last
    return padded


def _padded_planes(images: Tensor, geometry: ConvGeometry) -> Tensor:
    """As `_padded`, but the channels come last only in the shape."""
    return F.pad(images, [side for sides in reversed(geometry.padding) for side in sides]).movedim(1, -1)


def _unfolded(padded: Tensor, geometry: ConvGeometry, axes: range) -> Tensor:
    for axis in axes:
        span = geometry.dilation[axis] * (geometry.kernel[axis] - 1) + 1
        padded = padded.unfold(axis + 1, span, geometry.stride[axis])[..., :: geometry.dilation[axis]]
    return padded
