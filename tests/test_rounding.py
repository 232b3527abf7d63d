import math

import pytest
import torch

from torchlopt._rounding import round_stochastically

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def test_every_value_that_the_dtype_holds_is_kept(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    for count in (0, 1, 12345):
        torch.testing.assert_close(
            round_stochastically(every.float(), dtype, count), every, rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("value", [1.0003, -0.99991, 317.3, 2.3e-6, -1e-8])
def test_the_mean_of_the_roundings_is_the_value(dtype, value):
    rounded = round_stochastically(torch.full((2**16,), value), dtype, torch.tensor(7)).double()
    low, high = rounded.unique()
    assert torch.nextafter(low.to(dtype), torch.tensor(math.inf, dtype=dtype)) == high
    assert abs(rounded.mean() - value) < 1e-3 * (high - low)


def test_steps_far_below_the_spacing_add_up_in_each_element(dtype):
    spacing, values = torch.finfo(dtype).eps, torch.ones(64, dtype=dtype)
    for count in range(1000):
        values = round_stochastically(values.float() + spacing / 50, dtype, count)
    assert ((values.float() - 1) / spacing - 20).abs().max() <= 3


def test_a_finite_value_stays_finite(dtype):
    values = torch.tensor([torch.finfo().max, torch.finfo().min]).repeat(100)
    assert round_stochastically(values, dtype, 3).abs().eq(torch.finfo(dtype).max).all()


def test_a_piece_rounds_as_it_does_within_its_tensor(dtype):
    values = torch.randn(70_100, generator=torch.Generator().manual_seed(0))
    whole = round_stochastically(values, dtype, 5)
    assert torch.equal(round_stochastically(values[70_000:], dtype, 5, first=70_000), whole[70_000:])
