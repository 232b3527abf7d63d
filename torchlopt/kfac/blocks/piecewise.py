"""The blocks of the normalized method. Their inverses are of factors with a mean eigenvalue of 1, damped relatively."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from torchlopt.kfac.blocks.base import BlockState, Shapes
from torchlopt.kfac.blocks.kronecker import Kronecker
from torchlopt.kfac.blocks.unfactored import Diagonal
from torchlopt.kfac.capture.calls import MatrixCall, Total

# Products with a piece cost four times its width for each weight, where the model's step costs six for each row.
PIECE_WIDTH = 128
_NARROWEST_PIECE = 32


class PiecewiseKronecker(Kronecker):
    """Each factor keeps diagonal blocks of about `PIECE_WIDTH`. The bias shares G, and has no part in A.

    A factor is a stack (groups * pieces, width, width), or (groups, size) if it is a diagonal.
    """

    _title = "Kronecker"

    def state_shapes(self) -> Shapes:
        return {name: self._shape(name) for name in "AG"}

    def whole_factors(self, state: BlockState) -> dict[str, Tensor]:
        factors = {}
        for name in "AG":
            factor, extra = state[name], name == "A" and self.layer.bias is not None
            if self._diagonal[name]:
                factors[name] = torch.nn.functional.pad(factor, (0, int(extra)), value=1)
            else:
                corner = [factor.new_ones(1, 1)] * extra
                factors[name] = torch.stack(
                    [torch.block_diag(*own, *corner) for own in factor.split(self.pieces[name])]
                )
        return factors

    @functools.cached_property
    def pieces(self) -> dict[str, int]:
        return {name: 1 if self._diagonal[name] else size // _piece_width(size) for name, size in self._size.items()}

    @functools.cached_property
    def _size(self) -> dict[str, int]:
        return dict(zip(self.layer.sides, self.layer.part_shapes()[0][1:], strict=True))

    def _input_sum(
        self, call: MatrixCall, dtype: torch.dtype, side: str, batch_size: int, total: Total
    ) -> tuple[Tensor, Any]:
        return call.input_sum(dtype, self._diagonal[side], None, self.pieces[side], total), call.count_rows()


class CachedKronecker(PiecewiseKronecker):
    """The factors, with their inverses."""

    state_shapes = Kronecker.state_shapes


class CachedDiagonal(Diagonal):
    """The diagonal, with its inverse."""

    _title = "Diagonal"

    def state_shapes(self) -> Shapes:
        return {"D": self.layer.shape, "D_inverse": self.layer.shape}

    def sum_shapes(self) -> Shapes:
        return {"D": self.layer.shape}


def _piece_width(size: int) -> int:
    """The divisor of `size` that is nearest `PIECE_WIDTH`, and if it can be one that suits tensor cores."""
    widths = [width for width in range(min(size, _NARROWEST_PIECE), size + 1) if size % width == 0]
    return min(widths, key=lambda width: abs(math.log2(width / PIECE_WIDTH)) + (width % 8 != 0) / 2)
