"""Helm judges each tensor by itself, when it first steps, unless a mark says what it is."""

import math

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import torchlopt
from tests.defaults.problems import built, noise
from tests.helpers import HAND_MADE, assert_same, looking_trained

either_path = pytest.mark.parametrize("fused", [True, False])
TRAINED, FRESH = looking_trained(128, 128).float() / 25, noise(128, 128) / 11
DOWN, UP = noise(8, 128) / 20, torch.zeros(128, 8)
# With no slope yet, an adapter's gain goes a third of the way to exp(-1.2).
FIRST_SHARE = 0.3 * math.exp(-1.2 / 3)


def first_step_sizes(tensors, fused=True, **marks):
    """Under the hand-made rule, in which no tensor's step depends on another's gradient."""
    params = [nn.Parameter(tensor.clone()) for tensor in tensors]
    groups = [{"params": params[:1], **marks}] + [{"params": params[1:]}] * (len(params) > 1)
    optimizer = torchlopt.Helm(groups, weights=HAND_MADE, fused=fused)
    for param in params:
        param.grad = noise(*param.shape, seed=5)
    optimizer.step()
    return [stats["step_size"] for stats in optimizer.stats.values()]


@either_path
@pytest.mark.parametrize(
    ("trained", "fresh", "marks"),
    [
        (TRAINED, FRESH, {}),
        (TRAINED, FRESH, {"embedding": True}),
        (1 + noise(128) / 5, torch.ones(128), {}),
        (noise(512) ** 3, 4 * noise(512), {}),
    ],
)
def test_a_trained_tensor_among_fresh_ones_takes_small_steps(fused, trained, fresh, marks):
    found, alone = (first_step_sizes([trained, *[FRESH] * others], fused, **marks)[0] for others in (20, 0))
    assert found == pytest.approx(alone, rel=1e-3)
    assert found < first_step_sizes([fresh], fused, **marks)[0] / 5


@either_path
def test_a_fresh_matrix_among_trained_ones_takes_ordinary_steps(fused):
    assert first_step_sizes([FRESH, *[TRAINED] * 20], fused)[0] == pytest.approx(first_step_sizes([FRESH])[0], rel=0.01)


@either_path
@pytest.mark.parametrize(
    ("layer", "share"),
    [
        pytest.param([UP, DOWN], FIRST_SHARE, id="adapter"),
        pytest.param([UP.T.contiguous(), DOWN.T.contiguous()], FIRST_SHARE, id="adapter, written x @ A @ B"),
        pytest.param([noise(128, 8), DOWN], 1, id="bottleneck"),
        pytest.param([torch.zeros(16, 16, 3, 3), noise(16, 16, 3, 3) / 20], 1, id="UNet"),
        pytest.param([torch.zeros(768, 128), *[FRESH] * 4], 1, id="DiT"),
    ],
)
def test_only_adapters_take_a_share_of_a_fresh_matrixs_step(fused, layer, share):
    among_fresh = first_step_sizes([layer[0], *[FRESH] * 9])[0]
    assert first_step_sizes(layer * 3, fused)[0] == pytest.approx(share * among_fresh, rel=1e-3)


@either_path
def test_adapters_lower_their_steps_where_the_path_leads_nowhere(fused):
    def last_step_size(*others):
        params = [nn.Parameter(each.clone()) for each in (UP, *others)]
        optimizer = torchlopt.Helm(params, weights=HAND_MADE, fused=fused)
        for step in range(60):
            for param in params:
                param.grad = noise(*param.shape, seed=step)
            optimizer.step()
        return optimizer.stats["0"]["step_size"]

    assert last_step_size(DOWN) < 0.5 * FIRST_SHARE * last_step_size(*[FRESH] * 4)


@either_path
@pytest.mark.parametrize("neighbour", [TRAINED, FRESH])
@pytest.mark.parametrize("tensor", [TRAINED, FRESH, torch.ones(128)])
def test_the_mark_overrules_the_values_and_the_neighbours(fused, neighbour, tensor):
    small, large = (first_step_sizes([tensor, *[neighbour] * 9], fused, pretrained=mark)[0] for mark in (True, False))
    assert small < large / 5
    assert [small, large] == pytest.approx([first_step_sizes([tensor], pretrained=each)[0] for each in (True, False)])


def test_a_mark_that_is_no_truth_value_is_refused():
    with pytest.raises(ValueError, match="pretrained must be True or False, got 'yes'"):
        torchlopt.Helm([{"params": [nn.Parameter(torch.ones(1))], "pretrained": "yes"}])


@either_path
@pytest.mark.parametrize("early", ["asked for", "asked for and loaded", "made beside another layer's"])
def test_state_that_was_made_before_the_weights_came_changes_nothing(fused, early):
    def last_step_size(is_early):
        model = built(lambda: nn.Sequential(nn.Linear(128, 128, bias=False), nn.Linear(128, 2)))
        optimizer = torchlopt.Helm(model, 100, fused=fused)
        if not is_early:
            model[0].weight.data = TRAINED.clone()
        if early.startswith("made"):
            model[1](noise(8, 128)).sum().backward()
            optimizer.step()
        elif is_early:
            state = get_state_dict(model, optimizer)[1] and optimizer.state_dict()
            if early.endswith("loaded"):
                (optimizer := torchlopt.Helm(model, 100, fused=fused)).load_state_dict(state)
        model[0].weight.data = TRAINED.clone()
        model(noise(8, 128)).square().sum().backward()
        optimizer.step()
        return optimizer.stats, model.state_dict()

    assert_same(last_step_size(True), last_step_size(False))


def test_learned_optimizer_is_helm_by_default():
    def trained_by(kind):
        model = built(lambda: nn.Sequential(nn.Embedding(200, 8), nn.Linear(8, 8), nn.Linear(8, 200)))
        optimizer = kind(model, num_steps=10, weight_decay=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(torch.arange(20)), torch.arange(20)).backward()
            optimizer.step()
        return list(model.parameters())

    torch.testing.assert_close(trained_by(torchlopt.LearnedOptimizer), trained_by(torchlopt.Helm))
