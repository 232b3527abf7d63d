"""Block-diagonal Kronecker factors, for a stack of matrices of one shape.

Each side's second moments are taken of the gradient whitened on the other side, as in KL-Shampoo. A factor
is stored as its rows, each as wide as a block.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchlopt.linalg import safe_sqrt

# Each Newton-Schulz iteration first stretches the spectrum by one of these. Together they invert, to within
# 5%, the roots of eigenvalues down to 1e-4 of the block's norm, and amplify smaller ones no further.
STRETCHES = (1.644, 1.644, 1.644, 1.6, 1.43, 1.18)


def set_to_identity_(zeros: Tensor) -> None:
    """Factors lie along the last two axes."""
    side, width = zeros.shape[-2:]
    whole = side - side % width
    zeros[..., :whole, :].unflatten(-2, (-1, width)).diagonal(0, -2, -1).fill_(1)
    zeros[..., whole:, :].diagonal(0, -2, -1).fill_(1)


def gram_sums(left: Tensor, right: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
    """Each side's sums of products, of the gradient under the other side's inverse root."""
    return block_grams(times_right(grads, right), left.shape[2]), block_grams(times(left, grads).mT, right.shape[2])


def whiten(left: Tensor, right: Tensor, matrices: Tensor) -> Tensor:
    """Each matrix between its two inverse roots."""
    return times_right(times(left, matrices), right)


def traces(moments: Tensor) -> Tensor:
    """Of each factor of a stack."""
    return _blocks(moments, moments.shape[2]).diagonal(0, -2, -1).sum((1, 2))


def inverse_roots(moments: Tensor, mean_eigenvalue: Tensor, damping: Tensor, tile: int = 0) -> Tensor:
    """Of the moments over their mean eigenvalue, plus the damping. It needs only products, so it never syncs.

    The narrow blocks along one `tile` are iterated as the one matrix that they make up.
    """
    _, side, width = moments.shape
    blocks = _blocks(moments, width) / (mean_eigenvalue[:, None, None, None] + 1e-20)
    squares, damping = blocks.square().sum((-2, -1), keepdim=True), damping[:, None, None, None]
    if width < min(tile, side):
        by_tile = _blocks(squares.flatten(2), tile // width)
        squares = by_tile.sum(2, keepdim=True).expand_as(by_tile).flatten(1, 2)[:, : blocks.shape[1], None]
    bound, identity = safe_sqrt(squares) + damping, torch.eye(width, dtype=moments.dtype, device=moments.device)
    root = (torch.addcmul(blocks, damping, identity) / bound).flatten(0, 1)
    first, *others = STRETCHES
    inverse = correction = torch.add(1.5 * first * identity, root, alpha=-0.5 * first**3)
    for stretch in others:
        root = root.bmm(correction)
        correction = torch.baddbmm(identity, inverse, root, beta=1.5 * stretch, alpha=-0.5 * stretch**3)
        inverse = correction.bmm(inverse)
    return _rows(inverse.view_as(blocks) * bound.rsqrt(), side)


def _blocks(matrices: Tensor, width: int) -> Tensor:
    """Cut the rows into blocks, and fill up the last with zeros."""
    missing = -matrices.shape[1] % width
    return (F.pad(matrices, (0, 0, 0, missing)) if missing else matrices).unflatten(1, (-1, width))


def _products(first: Tensor, second: Tensor) -> Tensor:
    return torch.bmm(first.flatten(0, 1), second.flatten(0, 1)).unflatten(0, first.shape[:2])


def _rows(blocks: Tensor, side: int) -> Tensor:
    return blocks.flatten(1, 2)[:, :side]


def times(factor: Tensor, matrices: Tensor) -> Tensor:
    """Each matrix with a block-diagonal factor on its left."""
    width = factor.shape[2]
    return _rows(_products(_blocks(factor, width), _blocks(matrices, width)), matrices.shape[1])


def times_right(matrices: Tensor, factor: Tensor) -> Tensor:
    """Each matrix with a block-diagonal factor on its right."""
    width, columns = factor.shape[2], matrices.shape[2]
    matrices = _products(_blocks(matrices.mT, width).mT, _blocks(factor, width))
    return matrices.transpose(1, 2).flatten(2)[..., :columns]


def block_grams(matrices: Tensor, width: int) -> Tensor:
    """The products of the rows within each block."""
    blocks = _blocks(matrices, width).flatten(0, 1)
    return _rows(blocks.bmm(blocks.mT).unflatten(0, (len(matrices), -1)), matrices.shape[1])
