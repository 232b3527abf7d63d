"""Linear algebra that several rules share."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from torchlopt._internals import onednn_product

_GRAM_STRIP = 128
# oneDNN compiles a kernel for each shape, so rows go to it in few different numbers.
_GRAM_STEP = 64
# It adds up in one long chain, which over more rows than this would round more than MKL does.
_GRAM_HEIGHT = 256
# Below these, a call of oneDNN costs more than it saves. The work is in multiplications for each thread.
_ONEDNN_MIN_SIDE, _ONEDNN_MIN_WORK = 32, 2**22


def safe_sqrt(x: Tensor) -> Tensor:
    """A square root whose derivative at 0 is 0, where the true one would turn a meta-gradient into NaN."""
    return x.clamp_min(torch.finfo(x.dtype).tiny).sqrt()


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of each matrix in the last two axes toward 1.

    Five Newton-Schulz iterations with Muon's coefficients, which end between about 0.7 and 1.2.
    """
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if tall else matrices
    x = (x / (safe_sqrt(x.square().sum((-2, -1), keepdim=True)) + 1e-8)).reshape(-1, *x.shape[-2:])
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return (x.mT if tall else x).reshape(matrices.shape)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`torch.bmm`. Large float32 products on x86 go to oneDNN, unless they are to be differentiated.

    MKL has half its speed on AMD's processors, and loses a third on an odd side, which a bias gives a Kronecker factor.
    """
    is_large = len(left) and suits_onednn(left.shape[1], left.shape[2], right.shape[2], left, right)
    if not is_large or _is_recorded(left, right):
        return torch.bmm(left, right)
    products = [_by_onednn(*pair) for pair in zip(left, right, strict=True)]
    return products[0].unsqueeze(0) if len(products) == 1 else torch.stack(products)


def suits_onednn(rows: int, inner: int, columns: int, *operands: Tensor) -> bool:
    """Whether oneDNN can multiply matrices like `operands`, and is worth calling at this size."""
    if min(rows, inner, columns) < _ONEDNN_MIN_SIDE or not all(x.is_cpu for x in operands):
        return False
    is_large = rows * inner * columns >= _ONEDNN_MIN_WORK * torch.get_num_threads()
    return is_large and all(map(_is_plain_float32, operands)) and _has_onednn()


def _is_plain_float32(x: Tensor) -> bool:
    is_dense = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and x.dtype == torch.float32
    return is_dense and torch.func.debug_unwrap(x) is x and forward_ad.unpack_dual(x).tangent is None


def _is_recorded(*operands: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in operands)


def _has_onednn() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def _by_onednn(left: Tensor, right: Tensor) -> Tensor:
    # On any other strides oneDNN falls back to a loop that is hundreds of times slower.
    return onednn_product(*(x if x.T.is_contiguous() else x.contiguous() for x in (left, right)))


def gram(rows: Tensor) -> Tensor:
    """`rows.mT @ rows` for a stack of matrices."""
    return mirror(half_gram(rows))


def half_gram(rows: Tensor, total: Tensor | None = None) -> Tensor:
    """`gram(rows)`, added to `total` if there is one. Above the diagonal it may be wrong until `mirror` has run."""
    count, height, width = rows.shape
    strip = _GRAM_STRIP if _has_halves(rows) else width
    is_large = count == 1 and height >= _GRAM_STEP and suits_onednn(width, min(height, _GRAM_HEIGHT), strip, rows)
    if not (is_large or _has_halves(rows)):
        return rows.mT @ rows if total is None else total.add_(rows.mT @ rows)
    total = rows.new_zeros(1, width, width) if total is None else total
    for columns in map(_padded_columns, rows[0].split(_GRAM_HEIGHT)) if is_large else rows.mT:
        for start in range(0, width, strip):
            target, left = total[0, start:, start : start + strip], columns[start:]
            if is_large:
                target.add_(_by_onednn(left, left[:strip].T))
            else:
                target.addmm_(left, left[:strip].T)
    return total


def mirror(matrices: Tensor) -> Tensor:
    """Complete what `half_gram` gave, in place."""
    for start in range(_GRAM_STRIP, matrices.shape[2] if _has_halves(matrices) else 0, _GRAM_STRIP):
        strip = slice(start - _GRAM_STRIP, start)
        matrices[0, strip, start:] = matrices[0, start:, strip].T
    return matrices


def _has_halves(stack: Tensor) -> bool:
    """Elsewhere the further calls cost more than half the arithmetic."""
    return len(stack) == 1 and stack.is_cpu and stack.shape[2] >= 2 * _GRAM_STRIP


def _padded_columns(rows: Tensor) -> Tensor:
    missing = -len(rows) % _GRAM_STEP
    return (nn.functional.pad(rows, (0, 0, 0, missing)) if missing else rows).T.contiguous()
