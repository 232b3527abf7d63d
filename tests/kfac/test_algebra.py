"""The products and decompositions under the blocks."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.helpers import randn
from tests.kfac.forms import close
from torchlopt._distributed import ALONE
from torchlopt.kfac.blocks.base import Decomposition
from torchlopt.kfac.capture.patches import ConvGeometry, patch_columns, patch_moments, patches
from torchlopt.kfac.curvature.inversion import decompose
from torchlopt.linalg import gram, half_gram, mirror, product


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(pairs(1, 4), pairs(1, 2), pairs(0, 4), pairs(1, 3), pairs(1, 6), st.sampled_from([1, 16]))
def test_patches_and_their_moments_are_unfolds(kernel, stride, padding, dilation, size, channels):
    assume(all(n + 2 * p > d * (k - 1) for n, p, d, k in zip(size, padding, dilation, kernel, strict=True)))
    images, window = randn(2, channels, *size), ConvGeometry.of(torch.empty(1, 1, *kernel), stride, padding, dilation)
    rows = F.unfold(images, kernel, dilation, padding, stride).mT.flatten(0, 1)
    close(patches(images, window)[:, 0], rows)
    close(patch_columns(images, window, 1)[:, 0].mT.flatten(0, 1), F.pad(rows, (0, 1), value=1))
    close(patch_moments(images, window), ((rows.T @ rows)[None], rows.sum(0)[None]))


@pytest.mark.parametrize("width", [255, 256, 300])
def test_gram_by_strips_is_the_plain_product(width):
    rows = randn(1, 70, width)
    close(gram(rows), rows.mT @ rows)


@pytest.mark.parametrize("width", [100, 255, 256, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_halves_of_any_height_add_up_to_the_gram(width, dtype):
    rows, total = randn(1, 1500, width).to(dtype), None
    for part in rows.split([1100, 0, 3, 397], 1):
        total = half_gram(part, total)
    expected = rows.double().mT @ rows.double()
    torch.testing.assert_close(mirror(total).double(), expected, rtol=0, atol=2e4 * torch.finfo(dtype).eps)


def test_a_large_product_can_be_differentiated_and_mapped():
    left, right = (randn(2, 400, 400, seed=seed).float() / 20 for seed in range(2))
    expected = left @ right
    torch.testing.assert_close(product(left, right), expected)
    torch.testing.assert_close(torch.vmap(product)(left[:, None], right[:, None])[:, 0], expected)
    torch.testing.assert_close(torch.func.jvp(lambda x: product(x, right), (left,), (left,))[1], expected)
    (gradient,) = torch.autograd.grad(product(left.requires_grad_(), right), left, right)
    torch.testing.assert_close(gradient, right @ right.mT)


def inverse_of(matrices, shift):
    return Decomposition(matrices, matrices.new_full((len(matrices),), shift), ("inverse",))


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, :201, :201].contiguous(), lambda x: x[:, :201, :201].contiguous().mT, lambda x: x[:, 1:, 1:]],
)
def test_a_large_product_is_right_for_any_strides(view):
    left, right = (view(torch.randn(1, 202, 202, generator=torch.Generator().manual_seed(n))) for n in range(2))
    torch.testing.assert_close(product(left, right).double(), left.double() @ right.double(), rtol=0, atol=2e-4)


def test_matrices_of_equal_size_are_inverted_in_one_batch(monkeypatch, device):
    factors = [gram(randn(1, 9, size, seed=seed).to(device)) for seed, size in enumerate([4, 5, 4, 4])]
    batches, cholesky = [], torch.linalg.cholesky_ex
    monkeypatch.setattr(
        torch.linalg, "cholesky_ex", lambda matrices: batches.append(len(matrices)) or cholesky(matrices)
    )
    results = decompose([inverse_of(factor, 0.5) for factor in factors], ALONE)
    assert batches == [3, 1]
    close(results, [[torch.linalg.inv(f + 0.5 * torch.eye(f.shape[1]).to(f))] for f in factors])


def test_a_singular_or_slightly_indefinite_factor_gets_a_positive_inverse():
    singular = gram(1e4 * randn(1, 2, 30).float())
    indefinite = singular - 1e-5 * singular[0].trace() * torch.eye(30)
    for (inverse,) in decompose([inverse_of(singular, 1e-12), inverse_of(indefinite, 1e-12)], ALONE):
        assert inverse.dtype == torch.float32
        assert (inverse[0].diag() > 0).all()
        assert inverse.isfinite().all()


def test_a_hopeless_matrix_fails_alone():
    good = gram(randn(1, 9, 3))
    results = decompose(
        [inverse_of(-good, 0.1), inverse_of(good, 0.1), Decomposition(good * torch.nan, None, ())], ALONE
    )
    assert [result is None for result in results] == [True, False, True]
