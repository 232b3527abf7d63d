"""Settings and loops that were written for AdamW."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.optim import lr_scheduler

import torchlopt
from tests.defaults.problems import built, classes, mlp, noise, train
from tests.helpers import assert_same, snapshot

KINDS = {
    "Helm": torchlopt.Helm,
    "plain Helm": lambda model, **settings: torchlopt.Helm(model, fused=False, **settings),
    "LearnedOptimizer": torchlopt.LearnedOptimizer,
    "KFAC": torchlopt.KFAC,
}
every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
both = pytest.mark.parametrize("make", [torchlopt.Helm, torchlopt.KFAC])
X, Y = classes()


def network():
    return built(lambda: mlp(16, 4))


def steps(model, optimizer, count, after_step=lambda step: None):
    return train(model, optimizer, X, Y, count, F.cross_entropy, after_step)


def set_rate(optimizer, rate):
    for group in optimizer.param_groups:
        group["lr"] = rate


def changes(model, optimizer):
    """The root mean square of one step's change in each matrix."""
    before = [layer.weight.detach().clone() for layer in model[::2]]
    steps(model, optimizer, 1)
    return torch.stack(
        [(layer.weight - old).square().mean().sqrt() for layer, old in zip(model[::2], before, strict=True)]
    )


def one_cycle(optimizer):
    schedule = lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=201)
    return lambda _: schedule.step()


def cyclic(optimizer):
    schedule = lr_scheduler.CyclicLR(optimizer, 3e-4, 3e-3, step_size_up=50)
    return lambda _: schedule.step()


def written_after_each_step(optimizer):
    return lambda step: set_rate(optimizer, 3e-3 * (1 - step / 200))


@pytest.mark.parametrize("make", [torchlopt.Helm, torchlopt.LearnedOptimizer, torchlopt.KFAC])
@pytest.mark.parametrize(
    ("settings", "schedule"),
    [
        ({"lr": 1e-3}, None),
        ({"weight_decay": 0.1}, None),
        ({"lr": 3e-3, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1, "fused": None, "amsgrad": False}, None),
        *(({}, schedule) for schedule in (one_cycle, cyclic, written_after_each_step)),
    ],
)
def test_adamws_settings_train_at_least_as_well(make, settings, schedule):
    def loss_under(make):
        optimizer = make(model := network(), **settings)
        return steps(model, optimizer, 200, *[schedule(optimizer)] if schedule else [])

    assert loss_under(make) < 1.1 * loss_under(lambda model, **given: torch.optim.AdamW(model.parameters(), **given))


@both
def test_rare_inputs_do_not_use_up_a_small_rate(make):
    x = torch.cat([X, 0.1 * (noise(len(X), 16, seed=5) > 2.3)], 1)

    def loss_under(make):
        model = built(lambda: mlp(32, 4))
        return train(model, make(model, lr=1e-3), x, Y, 150, F.cross_entropy)

    assert loss_under(make) < loss_under(lambda model, lr: torch.optim.AdamW(model.parameters(), lr))


@every_kind
@pytest.mark.parametrize("lr", [1e-5, torch.tensor(1e-5)])
def test_a_small_rate_is_the_size_of_a_step(make, lr):
    optimizer = make(model := network().double(), lr=lr, weight_decay=0.0)
    x = X.double()
    for _ in range(10):
        before = model[0].weight.detach().clone()
        train(model, optimizer, x, Y, 1, F.cross_entropy)
        assert 0.9e-5 < (model[0].weight - before).square().mean().sqrt() < 1.001e-5


@every_kind
def test_a_schedule_on_a_rate_that_never_limits_still_shapes_the_steps(make):
    runs = [(model := network(), make(model, lr=0.015)) for _ in range(2)]
    for (model, optimizer), rate in zip(runs, (0.015, 0.005), strict=True):
        steps(model, optimizer, 3)
        set_rate(optimizer, rate)
    torch.testing.assert_close(changes(*runs[0]), 3 * changes(*runs[1]), rtol=1e-3, atol=0)


@every_kind
@pytest.mark.parametrize("announced", [True, False])
def test_a_multiplier_stays_one_when_it_falls_low_also_after_a_resume(make, announced):
    default = make(network()).defaults["lr"]
    sizes = []
    for factor in (1, 0.01):
        optimizer = make(model := network())
        if announced:
            lr_scheduler.LambdaLR(optimizer, lambda _: 1)
        else:
            steps(model, optimizer, 3)
        set_rate(optimizer, factor * default)
        (resumed := make(model := copy.deepcopy(model))).load_state_dict(optimizer.state_dict())
        sizes.append(changes(model, resumed))
    torch.testing.assert_close(sizes[0], 100 * sizes[1], rtol=0.01, atol=0)


@every_kind
def test_a_run_at_a_written_rate_resumes_bit_for_bit(make):
    set_rate(optimizer := make(model := network()), 3e-3)
    steps(model, optimizer, 5, lambda step: set_rate(optimizer, 3e-3 / (step + 1)))
    (resumed := make(second := network())).load_state_dict(optimizer.state_dict())
    second.load_state_dict(model.state_dict())
    for run in ((model, optimizer), (second, resumed)):
        steps(*run, 3)
    assert_same(snapshot(second, resumed), snapshot(model, optimizer))


def test_kfacs_weight_decay_is_adamws():
    found = []
    for decay in (0.0, 0.5):
        steps(model := network(), torchlopt.KFAC(model, 1e-4, weight_decay=decay), 1)
        found.append(model[0].weight)
    torch.testing.assert_close(found[0] - found[1], 1e-4 * 0.5 * network()[0].weight, rtol=0, atol=1e-7)


def test_only_method_chooses_kfacs_method():
    def state_after(**settings):
        steps(model := network(), optimizer := torchlopt.KFAC(model, **settings), 3)
        return snapshot(model, optimizer)

    assert_same(state_after(damping=0.01), state_after())
    assert state_after(method="classic")[1]["param_groups"][0]["rule"] == "kfac"


@both
@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"maximize": True}, "negate the loss"),
        ({"betas": (0.9, 1.0)}, "betas must be in"),
        ({"eps": -1}, "eps must be"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(make, settings, cure):
    with pytest.raises(ValueError, match=cure):
        make(network(), **settings)


def test_a_rate_in_the_place_of_helms_length_is_named():
    with pytest.raises(ValueError, match=r"Write lr=0\.001"):
        torchlopt.Helm(network(), 1e-3)


@every_kind
@pytest.mark.parametrize(("is_pruned", "masked_from"), [(True, 0), (True, 20), (False, 0)])
def test_entries_whose_gradient_is_masked_stay_where_they_are(make, is_pruned, masked_from):
    model = built(lambda: nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 140)))
    steps(model, optimizer := make(model), masked_from)
    masks = {layer.weight: noise(*layer.weight.shape) > 0 for layer in model[::2]}
    for weight, is_free in masks.items():
        weight.data *= is_free if is_pruned else 1
        weight.register_hook(is_free.mul)
    before = [weight.detach().clone() for weight in masks]
    steps(model, optimizer, 20)
    for (weight, is_free), old in zip(masks.items(), before, strict=True):
        assert torch.equal(weight != old, is_free)


@both
def test_lazy_modules_train_as_their_twins_do(make):
    lazy = nn.Sequential(nn.LazyLinear(32), nn.ReLU(), nn.LazyLinear(4))
    optimizer, twin = make(lazy), network()
    lazy.load_state_dict(twin.state_dict())
    assert steps(lazy, optimizer, 5) == pytest.approx(steps(twin, make(twin), 5))


@both
def test_lazy_modules_get_their_shapes_in_the_first_pass(make):
    model = nn.Sequential(nn.LazyLinear(32), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(4))
    model[2].unused = nn.LazyLinear(3)
    assert built(lambda: steps(model, make(model), 60)) < 0.5


@both
@pytest.mark.parametrize("has_state", [False, True])
def test_a_table_may_be_resized_before_the_first_step(make, has_state):
    losses = []
    for rows in (200, 10):
        model = built(lambda: nn.Sequential(nn.Embedding(200, 8), nn.Linear(8, 4)))
        table, model[0].weight.data = model[0].weight.data, model[0].weight.data[:rows].clone()
        optimizer = make(model)
        if has_state:
            get_state_dict(model, optimizer)
        model[0].weight.data = table
        losses.append(train(model, optimizer, torch.arange(200), torch.arange(200) % 4, 5, F.cross_entropy))
    assert losses[0] == losses[1]


@pytest.mark.parametrize("make", [torchlopt.Helm, torchlopt.LearnedOptimizer, torchlopt.KFAC])
@pytest.mark.parametrize("as_given", [list, iter, lambda params: params[0]])
def test_a_group_without_names_can_join_named_ones(make, as_given):
    optimizer = make(model := network()[:2])
    head = model.append(built(lambda: nn.Linear(32, 4, bias=False)))[-1]
    optimizer.add_param_group({"params": as_given([head.weight])})
    before = head.weight.detach().clone()
    steps(model, optimizer, 2)
    assert (head.weight != before).any()
