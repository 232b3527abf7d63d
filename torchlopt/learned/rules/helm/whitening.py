"""Block-diagonal Kronecker factors, for a stack of matrices of one shape.

Each side's second moments are taken of the gradient whitened on the other side, as in KL-Shampoo.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchlopt.learned.rules.helm.shapes import BLOCK, factor_size
from torchlopt.linalg import safe_sqrt

# Each Newton-Schulz iteration first stretches the spectrum by one of these. Together they invert, to within
# 5%, the roots of eigenvalues down to 1e-4 of the block's norm, and amplify smaller ones no further.
_STRETCHES = (1.644, 1.644, 1.644, 1.6, 1.43, 1.18)


def first_factors(rows: int, columns: int, like: Tensor) -> Tensor:
    """No second moments yet, and the identity for their inverse roots."""
    identity = torch.cat([_identity(side, like).flatten() for side in (rows, columns)])
    return torch.stack([torch.zeros_like(identity), identity])


def advanced(factors: Tensor, grads: Tensor, rate: Tensor, damping: Tensor, refresh: Tensor) -> Tensor:
    """The factors after one more gradient. The inverse roots change only where `refresh` is set."""
    left, right = _sides(factors[:, 1], grads.shape)
    fresh = _grams(_times(right, grads.mT).mT), _grams(_times(left, grads).mT)
    moments = torch.lerp(factors[:, 0], _joined(*fresh), rate[:, None])
    roots = _joined(*(_inverse_roots(side, damping) for side in _sides(moments, grads.shape)))
    return torch.stack([moments, torch.where(refresh[:, None], roots, factors[:, 1])], 1)


def whitened(factors: Tensor, matrices: Tensor) -> Tensor:
    """Each matrix between its two inverse roots."""
    left, right = _sides(factors[:, 1], matrices.shape)
    return _times(left, _times(right, matrices.mT).mT)


def _sides(flat: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    count, rows, columns = shape
    cut = factor_size(rows)
    return flat[:, :cut].reshape(count, rows, -1), flat[:, cut:].reshape(count, columns, -1)


def _joined(left: Tensor, right: Tensor) -> Tensor:
    return torch.cat([left.flatten(1), right.flatten(1)], 1)


def _identity(side: int, like: Tensor) -> Tensor:
    width = min(side, BLOCK)
    return torch.eye(width, dtype=like.dtype, device=like.device).repeat(-(-side // width), 1)[:side]


def _blocks(matrices: Tensor) -> Tensor:
    """Cut the rows into blocks, and fill up the last with zeros."""
    width = min(matrices.shape[1], BLOCK)
    missing = -matrices.shape[1] % width
    return (F.pad(matrices, (0, 0, 0, missing)) if missing else matrices).unflatten(1, (-1, width))


def _rows(blocks: Tensor, side: int) -> Tensor:
    return blocks.flatten(1, 2)[:, :side]


def _times(factor: Tensor, matrices: Tensor) -> Tensor:
    return _rows(_blocks(factor) @ _blocks(matrices), matrices.shape[1])


def _grams(matrices: Tensor) -> Tensor:
    blocks = _blocks(matrices)
    return _rows(blocks @ blocks.mT, matrices.shape[1]) / matrices.shape[2]


def _inverse_roots(moments: Tensor, damping: Tensor) -> Tensor:
    """Of the moments over their mean eigenvalue, plus the damping. It needs only products, so it never syncs."""
    blocks, damping = _blocks(moments), damping[:, None, None, None]
    mean = blocks.diagonal(0, -2, -1).sum((1, 2)) / moments.shape[1]
    blocks = blocks / (mean[:, None, None, None] + 1e-20)
    identity = _identity(moments.shape[2], moments)
    bound = safe_sqrt(blocks.square().sum((-2, -1), keepdim=True)) + damping
    root, inverse = (blocks + damping * identity) / bound, identity
    for stretch in _STRETCHES:
        correction = 1.5 * stretch * identity - 0.5 * stretch**3 * (inverse @ root)
        root, inverse = root @ correction, correction @ inverse
    return _rows(inverse * bound.rsqrt(), moments.shape[1])
