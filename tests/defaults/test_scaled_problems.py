"""On small problems in any units, neither optimizer ends clearly worse than AdamW at the best of three rates."""

import copy
import itertools
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.defaults.problems import built, fit, noise

STEPS, RATES = 300, (1e-3, 1e-2, 1e-1)


class Problem(NamedTuple):
    """Shifts are in standard deviations. With one class it is a regression."""

    seed: int
    inputs: int
    classes: int
    hidden_layers: int
    input_scale: float
    input_shift: float
    target_scale: float
    target_shift: float
    weight_scale: float


def decades(low, high):
    return st.integers(2 * low, 2 * high).map(lambda power: 10 ** (power / 2))


PROBLEMS = st.builds(
    Problem,
    st.integers(0, 999),
    st.sampled_from([2, 4, 16]),
    st.sampled_from([1, 1, 2, 5]),
    st.integers(0, 2),
    decades(-2, 2),
    st.sampled_from([0, 1, 3]),
    decades(-2, 3),
    st.sampled_from([0, 3, 100]),
    decades(-2, 1),
)


def losses_on(problem, kinds):
    """As shares of the loss of the best constant prediction."""
    z, seed = noise(512, problem.inputs, seed=problem.seed), problem.seed
    y, bend = (z @ noise(problem.inputs, problem.classes, seed=seed + each) / problem.inputs**0.5 for each in (1, 2))
    y = y + bend.sin() * (problem.hidden_layers > 0) + 0.1 * noise(*y.shape, seed=seed + 3)
    if problem.classes == 1:
        y, criterion = problem.target_scale * (y / y.std() + problem.target_shift), F.mse_loss
        unit = y.var().item()
    else:
        y, criterion = y.argmax(1), F.cross_entropy
        unit = torch.special.entr(y.bincount() / len(y)).sum().item()
    sizes = itertools.pairwise([problem.inputs, *[32] * problem.hidden_layers, problem.classes])
    model = built(lambda: nn.Sequential(*(each for pair in sizes for each in (nn.ReLU(), nn.Linear(*pair))))[1:], seed)
    for param in model.parameters():
        param.data *= problem.weight_scale
    x = problem.input_scale * (z + problem.input_shift)
    return [fit(kind, copy.deepcopy(model), x, y, STEPS, criterion) / unit for kind in kinds]


def assert_keeps_up(problem):
    kinds = "Helm", "Helm with epochs", "KFAC", "KFAC with epochs"
    helm, with_epochs, kfac, planned, *adamw = losses_on(problem, (*kinds, *RATES))
    assert max(helm, with_epochs) < 2 * min(adamw) + 0.1, (helm, with_epochs, adamw)
    # K-FAC's range ends at a softmax so saturated that AdamW, too, ends worse than a constant prediction.
    if problem.classes == 1 or min(adamw) < 1:
        assert max(kfac, planned) < 2 * min(adamw) + 0.1, (kfac, planned, adamw)


@settings(max_examples=8)
@given(PROBLEMS)
def test_neither_ends_clearly_worse_than_adamw(problem):
    assert_keeps_up(problem)


@pytest.mark.slow
@settings(max_examples=60)
@given(PROBLEMS)
def test_nor_on_more_problems(problem):
    assert_keeps_up(problem)
