"""What a step of Helm asks of a GPU, counted without one, and held under a budget."""

import math

import pytest

from benchmarks import footprint, launches

pytest.importorskip("triton", reason="pip install --no-deps triton")


def test_launches_are_few_and_do_not_grow_with_the_tensors():
    few, many = (
        len(launches.launches_of_a_step(footprint.helm, shapes)) for shapes in (footprint.GPT2[:14], footprint.GPT2)
    )
    assert few == many <= 25


@pytest.mark.parametrize("shapes", [footprint.GPT2, [(1_000_000, 16)], [(16, 1_000_000)], [(8320, 8320)]])
def test_the_kernels_need_25_mb_for_the_roots_and_little_more(shapes):
    size = 4 * sum(map(math.prod, shapes))
    assert 0 < footprint.extra_memory(footprint.helm, shapes, triton=True) * size < 25.2e6 + 0.02 * size


@pytest.mark.slow
def test_the_plain_code_takes_at_most_a_thousand_launches_on_gpt2():
    assert launches.mean_plain_launches(footprint.helm, footprint.GPT2) <= 1000


LARGE = footprint.GPT2, [(1_000_000, 16)], [(4_000_000,)], [(1000, 1000)] * 8


@pytest.mark.parametrize("shapes", [[(256, 256)] * 16, *(pytest.param(each, marks=pytest.mark.slow) for each in LARGE)])
def test_the_plain_code_needs_under_one_copy(shapes):
    assert 0 < footprint.extra_memory(footprint.helm, shapes, triton=False) < 1
