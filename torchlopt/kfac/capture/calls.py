"""Recorded calls of layers. Each turns its input a, and a probe's gradient d at its output, into rows."""

import copy
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from torchlopt._precision import widen
from torchlopt.kfac.capture.layers import MATRIX_TAGS, Layer, Use
from torchlopt.kfac.capture.patches import (
    ConvGeometry,
    patch_columns,
    patch_moments,
    patches,
    pixels_read,
    positions_reading,
)
from torchlopt.linalg import half_gram

# The patches of one image are much alike.
_FEWEST_IMAGES = 16
_CPU_SQUARES = 2**20
# A sum so far, which is added to in place, or None before the first term.
Total: TypeAlias = Tensor | None


class Call(ABC):
    """One call. It holds no part of the autograd graph, since the graph holds it.

    Of two calls that report one parameter, that with the higher `trust` counts: a tag by hand has 2, an operation 1,
    and a registered module's input and output 0.
    """

    def __init__(self, use: Use, output: Tensor) -> None:
        self.use, self.shape, self.dtype = use, output.shape, output.dtype
        self.trust = 1

    def supports(self, layer: Layer) -> bool:
        """Whether this call, which uses the layer's lead slot, does so in the way the layer is laid out for."""
        if layer.weight is None:
            return self.use.bias == layer.bias
        same_kind = (self.use.tag in MATRIX_TAGS) == (layer.tag in MATRIX_TAGS) and self.use.groups == layer.shape[0]
        same_sides = layer.tied or self.use.transposed == layer.transposed
        return layer.tag != "generic" and self.use.weight == layer.weight and same_kind and same_sides

    @abstractmethod
    def shift_gradients(self, d: Tensor, batch_size: int) -> Tensor:
        """The gradient of the bias, a row for each example."""


class MatrixCall(Call):
    """A weight applied to rows of the shape (rows, groups, features). By default, to the last axis of `inputs`.

    Attributes:
        row_mask: Which rows count, if not all do. The inputs of the others are taken as zeros.
    """

    def __init__(self, use: Use, output: Tensor, inputs: Tensor) -> None:
        super().__init__(use, output)
        self._inputs = inputs.detach()
        self.row_mask: Tensor | None = None

    def input_rows(self, dtype: torch.dtype) -> Tensor:
        """The rows a."""
        rows = self._inputs.reshape(self.total_rows(), self.use.groups, self._inputs.shape[-1] // self.use.groups)
        return (rows if self.row_mask is None else rows * self.row_mask[:, None, None]).to(dtype)

    @abstractmethod
    def output_rows(self, d: Tensor) -> Tensor:
        """The rows d."""

    def by_example(self, rows: Tensor, batch_size: int) -> Tensor:
        """Split the axis of rows into examples and positions."""
        return _by_example(rows, self.shape[:-1], batch_size)

    def example_rows(self, d: Tensor, appended: int | None, batch_size: int) -> list[Tensor]:
        """The rows d and a, as (examples, positions, groups, size). Each a ends in `appended`, unless it is None."""
        a = self.input_rows(d.dtype)
        if appended is not None:
            a = torch.cat([a, a.new_full((*a.shape[:2], 1), appended)], 2)
        return [self.by_example(rows, batch_size) for rows in (self.output_rows(d), a)]

    def total_rows(self) -> int:
        """How many rows there are."""
        return self._inputs.shape[:-1].numel()

    def count_rows(self) -> Tensor | int:
        """How many rows count."""
        return self.total_rows() if self.row_mask is None else self.row_mask.sum()

    def reached_rows(self, d: Tensor) -> Tensor:
        """For each row, whether the probe has a gradient there."""
        return torch.linalg.vector_norm(d.reshape(-1, self.shape[-1]), dim=1) != 0

    def restricted_to(self, reached: Tensor) -> Self:
        """This call without the inputs of the other rows, whatever finite values they hold."""
        call = copy.copy(self)
        call.row_mask = reached
        return call

    def sampled(self, d: Tensor, most: int) -> tuple[Self, Tensor]:
        """This call on about `most` rows, if it has many more, and a d that keeps the sum of d d^T."""
        return self, d

    def input_sum(self, dtype: torch.dtype, diagonal: bool, appended: int | None, pieces: int, total: Total) -> Tensor:
        """`total` plus the sum of a a^T, its diagonal, or `pieces` diagonal blocks, as in `second_moments`."""
        count = 0 if appended is None else self.count_rows()
        return second_moments(in_pieces(self.input_rows(dtype), pieces), diagonal, total, appended, count)

    def output_sum(self, d: Tensor, diagonal: bool, pieces: int, total: Total) -> Tensor:
        """The same for d d^T."""
        return second_moments(in_pieces(self.output_rows(d), pieces), diagonal, total)

    def shift_gradients(self, d: Tensor, batch_size: int) -> Tensor:
        return self.by_example(self.output_rows(d), batch_size).sum(1).flatten(1)


class DenseCall(MatrixCall):
    """y = a @ W.T + b over any leading axes.

    Inside attention, `columns` picks this layer's outputs, rows are time-major over `sequences` examples, and the
    layers that read one input share its sums through `memo`.
    """

    def __init__(
        self,
        use: Use,
        output: Tensor,
        inputs: Tensor,
        columns: slice = slice(None),
        sequences: int | None = None,
        memo: dict[tuple[bool, int | None], Tensor] | None = None,
    ) -> None:
        super().__init__(use, output, inputs)
        self._columns, self._sequences, self._memo = columns, sequences, memo

    def output_rows(self, d: Tensor) -> Tensor:
        return d.reshape(-1, 1, self.shape[-1])[..., self._columns]

    def by_example(self, rows: Tensor, batch_size: int) -> Tensor:
        if self._sequences is not None:
            return rows.unflatten(0, (-1, self._sequences)).transpose(0, 1)
        return super().by_example(rows, batch_size)

    def restricted_to(self, reached: Tensor) -> Self:
        if self._memo is not None:
            # An earlier backward pass through this graph may have reached other rows.
            self._memo.clear()
        return super().restricted_to(reached)

    def sampled(self, d: Tensor, most: int) -> tuple[Self, Tensor]:
        if (stride := _stride(self.total_rows(), most)) == 1:
            return self, d
        call, d = copy.copy(self), _every(stride, d.reshape(-1, self.shape[-1]))
        call._inputs, call.shape = self._inputs.reshape(-1, self._inputs.shape[-1])[::stride], d.shape
        call._sequences = None
        return call, d

    def input_sum(self, dtype: torch.dtype, diagonal: bool, appended: int | None, pieces: int, total: Total) -> Tensor:
        if self._memo is None:
            return super().input_sum(dtype, diagonal, appended, pieces, total)
        if (diagonal, appended) not in self._memo:
            self._memo[diagonal, appended] = super().input_sum(dtype, diagonal, appended, pieces, None)
        shared = self._memo[diagonal, appended]
        return shared.clone() if total is None else total.add_(shared)


class EmbeddingCall(MatrixCall):
    """A dense layer with one-hot inputs. Rows at `padding_idx` count, and add to no sum."""

    def __init__(self, use: Use, output: Tensor, tokens: Tensor, vocabulary: int, padding_idx: int | None) -> None:
        self._tokens, self._vocabulary = tokens.flatten().to(torch.int64, copy=True), vocabulary
        super().__init__(use, output, self._tokens[:, None])
        self._padding = None if padding_idx is None else padding_idx % vocabulary

    def input_rows(self, dtype: torch.dtype) -> Tensor:
        rows = torch.zeros(len(self._tokens), self._vocabulary, dtype=dtype, device=self._tokens.device)
        rows.scatter_(1, self._tokens[:, None], 1)
        return self._unpadded(rows if self.row_mask is None else rows.mul_(self.row_mask[:, None]))

    def output_rows(self, d: Tensor) -> Tensor:
        return self._unpadded(d.reshape(-1, self.shape[-1]))

    def input_sum(self, dtype: torch.dtype, diagonal: bool, appended: int | None, pieces: int, total: Total) -> Tensor:
        size = self._vocabulary + (appended is not None)
        # `bincount` would wait for the device.
        ones = torch.ones_like(self._tokens) if self.row_mask is None else self.row_mask.long()
        counts = ones.new_zeros(size).index_add_(0, self._tokens, ones).to(dtype)
        if self._padding is not None:
            counts[self._padding].zero_()
        return added(total, counts.unsqueeze(0) if diagonal else counts.view(pieces, -1).diag_embed())

    def _unpadded(self, rows: Tensor) -> Tensor:
        return (rows if self._padding is None else rows * (self._tokens != self._padding)[:, None]).unsqueeze(1)


class ConvCall(MatrixCall):
    """A row for each example and output position."""

    def __init__(self, use: Use, output: Tensor, images: Tensor, geometry: ConvGeometry) -> None:
        super().__init__(use, output, geometry.batched(images.detach()))
        self._geometry = geometry
        self._positions = self.shape[-len(geometry.kernel) :].numel()
        self._read: Tensor | None = None

    def input_rows(self, dtype: torch.dtype) -> Tensor:
        return patches(self._masked_images(dtype), self._geometry)

    def output_rows(self, d: Tensor) -> Tensor:
        return self._by_channel(d).permute(0, 3, 1, 2).flatten(0, 1)

    def by_example(self, rows: Tensor, batch_size: int) -> Tensor:
        return rows.unflatten(0, (len(self._inputs), -1))

    def example_rows(self, d: Tensor, appended: int | None, batch_size: int) -> list[Tensor]:
        columns = self._by_channel(d), patch_columns(self._masked_images(d.dtype), self._geometry, appended)
        return [each.movedim(3, 1) for each in columns]

    def total_rows(self) -> int:
        return len(self._inputs) * self._positions

    def reached_rows(self, d: Tensor) -> Tensor:
        planes = d.reshape(len(self._inputs), -1, self._positions)
        # On a CPU a norm over this axis is many times slower.
        return (planes.abs().sum(1) != 0).flatten()

    def restricted_to(self, reached: Tensor) -> Self:
        """Patches overlap. So it drops the pixels that no reached row reads, and the rows that are then empty."""
        positions = reached.view(len(self._inputs), 1, *self.shape[-len(self._geometry.kernel) :])
        read = pixels_read(positions, self._geometry, self._inputs.shape[2:])
        call = super().restricted_to(reached | positions_reading(read, self._geometry).flatten())
        call._read = read
        return call

    def sampled(self, d: Tensor, most: int) -> tuple[Self, Tensor]:
        if (stride := _stride(len(self._inputs), max(most // self._positions, _FEWEST_IMAGES))) == 1:
            return self, d
        call, d = copy.copy(self), _every(stride, d)
        call._inputs, call.shape = self._inputs[::stride], d.shape
        return call, d

    def input_sum(self, dtype: torch.dtype, diagonal: bool, appended: int | None, pieces: int, total: Total) -> Tensor:
        geometry = self._geometry._replace(groups=self._geometry.groups * pieces)
        if diagonal or self._inputs.shape[1] % geometry.groups:
            return super().input_sum(dtype, diagonal, appended, pieces, total)
        products, sums = patch_moments(self._masked_images(dtype), geometry)
        if appended is None:
            return added(total, products)
        total = _bordered(total, sums, self.count_rows(), appended)
        total[:, :-1, :-1].add_(products)
        return total

    def output_sum(self, d: Tensor, diagonal: bool, pieces: int, total: Total) -> Tensor:
        planes = self._by_channel(d).unflatten(2, (pieces, -1)).flatten(1, 2)
        if diagonal or not planes.is_contiguous() or self._positions < planes.shape[2]:
            return super().output_sum(d, diagonal, pieces, total)
        # One product per example needs no transposed copy of d.
        return added(total, (planes @ planes.mT).sum(0))

    def _masked_images(self, dtype: torch.dtype) -> Tensor:
        return (self._inputs if self._read is None else self._inputs * self._read).to(dtype)

    def _by_channel(self, d: Tensor) -> Tensor:
        return d.reshape(len(self._inputs), self._geometry.groups, -1, self._positions)


class TransposedConvCall(MatrixCall):
    """A row for each example and input position. Its outputs are the patch that the position writes to."""

    def __init__(
        self, use: Use, output: Tensor, images: Tensor, geometry: ConvGeometry, output_padding: Sequence[int]
    ) -> None:
        super().__init__(use, output, geometry.batched(images.detach()).movedim(1, -1))
        self._geometry = geometry._replace(padding=((0, 0),) * len(geometry.kernel))
        margins = [(side, side - extra) for (side, _), extra in zip(geometry.padding, output_padding, strict=True)]
        self._margins = [side for sides in reversed(margins) for side in sides]

    def output_rows(self, d: Tensor) -> Tensor:
        images = d.reshape(len(self._inputs), *self.shape[1 - self._inputs.ndim :])
        return patches(F.pad(images, self._margins), self._geometry)

    def by_example(self, rows: Tensor, batch_size: int) -> Tensor:
        return rows.unflatten(0, (len(self._inputs), -1))

    def reached_rows(self, d: Tensor) -> Tensor:
        return self.output_rows(d).flatten(1).any(1)


class ScaleCall(Call):
    """y = normalised() * scale + shift. The parameters span the last `trailing` axes, or if that is 0 axis 1."""

    def __init__(self, use: Use, output: Tensor, normalised: Callable[[], Tensor], trailing: int) -> None:
        super().__init__(use, output)
        self._normalised, self._trailing = normalised, trailing

    def shift_gradients(self, d: Tensor, batch_size: int) -> Tensor:
        if not self._trailing:
            return d.reshape(*self.shape[:2], -1).sum(2)
        leading = self.shape[: -self._trailing]
        return _by_example(d.reshape(leading.numel(), -1), leading, batch_size).sum(1)

    def scale_gradients(self, d: Tensor, batch_size: int) -> Tensor:
        """The gradient of the scale, a row for each example."""
        return self.shift_gradients(d * widen(self._normalised()), batch_size)


def second_moments(
    rows: Tensor, diagonal: bool, total: Total = None, appended: int | None = None, count: Tensor | int = 0
) -> Tensor:
    """`total` plus the sum of row row^T for each group, or its diagonal. Matrices are whole only after `mirror`.

    Unless `appended` is None, `count` of the rows end in that 0 or 1. The others must be zeros.
    """
    if diagonal:
        # The squares of a language model's output gradients would be as large as its logits.
        parts = rows.split(max(1, _CPU_SQUARES // max(rows.shape[1:].numel(), 1))) if rows.is_cpu else [rows]
        squares = functools.reduce(torch.add, (part.square().sum(0) for part in parts))
        if appended is not None:
            squares = F.pad(squares, (0, 1))
            squares[:, -1] = count * appended
        return added(total, squares)
    if appended is None:
        return half_gram(rows.transpose(0, 1), total)
    total = _bordered(total, rows.sum(0), count, appended)
    half_gram(rows.transpose(0, 1), total[:, :-1, :-1])
    return total


def in_pieces(rows: Tensor, pieces: int) -> Tensor:
    """Each group's features as that many groups, whose moments are the diagonal blocks of its own."""
    return rows if pieces == 1 else rows.unflatten(2, (pieces, -1)).flatten(1, 2)


def _stride(count: int, most: int) -> int:
    """Odd, so that it meets every position of sequences of the usual lengths."""
    return 1 if count < 2 * most else count // most | 1


def _every(stride: int, d: Tensor) -> Tensor:
    sample = widen(d[::stride])
    return sample * math.sqrt(len(d) / len(sample))


def added(total: Total, more: Tensor) -> Tensor:
    """`total` plus `more`, in the memory of one of them."""
    return more if total is None else total.add_(more)


def _bordered(total: Total, sums: Tensor, count: Tensor | int, appended: int) -> Tensor:
    """`total` plus the last row and column, which the input that stands for a bias gives."""
    groups, width = sums.shape
    total = sums.new_zeros(groups, width + 1, width + 1) if total is None else total
    if appended:
        total[:, -1, :-1].add_(sums)
        total[:, :-1, -1].add_(sums)
        total[:, -1, -1].add_(count)
    return total


def _by_example(rows: Tensor, leading: torch.Size, batch_size: int) -> Tensor:
    """Examples run along the first leading axis, unless only the second has the batch's size."""
    if len(leading) > 1 and leading[0] != batch_size == leading[1]:
        return rows.unflatten(0, (leading[0], batch_size, -1)).transpose(0, 1).flatten(1, 2)
    flattened = len(leading) == 1 and leading[0] % batch_size == 0
    return rows.unflatten(0, (batch_size if flattened else math.prod(leading[:1]), -1))
