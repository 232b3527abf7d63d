"""No bound or decay of the optimizer's own keeps a parameter from its optimum, and no step dwarfs its tensor."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlopt
from tests.defaults.problems import Formula, built, classes, fit, mlp, noise, train
from tests.helpers import seeded

every_kind = pytest.mark.parametrize("kind", ["Helm", "Helm with epochs", "KFAC"])
pytestmark = pytest.mark.filterwarnings("ignore:.*(generic blocks|K-FAC does not know)")


@pytest.mark.parametrize("kind", ["Helm", "plain Helm", "KFAC"])
def test_a_line_far_from_the_start_is_found(kind):
    model, x = built(lambda: nn.Linear(1, 1)), noise(256, 1)
    fit(kind, model, x, 70 - 4 * x, 300)
    assert [model.weight.item(), model.bias.item()] == pytest.approx([-4, 70], abs=0.05)


@every_kind
def test_physical_constants_are_found_also_across_zero(kind):
    model = Formula(lambda own, t: own.height + own.pull * t * t / 2, height=torch.ones(()), pull=torch.ones(()))
    t = 2 * torch.rand(512, 1, generator=seeded())
    fit(kind, model, t, 100 - 9.81 * t * t / 2 + 0.1 * noise(512, 1), 600)
    assert [model.height.item(), model.pull.item()] == pytest.approx([100, -9.81], abs=0.1)


@every_kind
@pytest.mark.parametrize("starts_there", [True, False])
def test_a_matrix_with_large_entries_ends_at_the_least_squares_solution(kind, starts_there):
    model, x, truth = built(lambda: nn.Linear(8, 4, bias=False)), noise(1024, 8), 30 * noise(4, 8, seed=1)
    y = x @ truth.T + noise(1024, 4, seed=2)
    if starts_there:
        model.weight.data.copy_(truth)
    fit(kind, model, x, y, 400)
    torch.testing.assert_close(model.weight.detach(), torch.linalg.lstsq(x, y).solution.T, rtol=0, atol=0.3)


@every_kind
def test_a_table_of_offsets_reaches_them(kind):
    model, rows = built(lambda: nn.Sequential(nn.Embedding(50, 2))), torch.arange(1000) % 50
    offsets = 20 + 3 * noise(50, 2)
    assert fit(kind, model, rows, offsets[rows], 800) < 0.1


@every_kind
def test_a_learned_variance_is_the_residuals(kind):
    def negative_log_likelihood(log_variance, y):
        return (y.square() / log_variance.exp() + log_variance).mean() / 2

    model, y = Formula(lambda own, x: own.log_variance + 0 * x, log_variance=torch.zeros(1)), 10 * noise(1024, 1)
    fit(kind, model, y, y, 600, negative_log_likelihood)
    assert model.log_variance.exp().item() == pytest.approx(y.square().mean().item(), rel=0.15)


@every_kind
def test_a_probe_learns_from_a_feature_that_is_not_the_first(kind):
    x = noise(512, 2)
    losses = [
        fit(each, built(lambda: nn.Linear(2, 2)), x, (x[:, 1] > 0).long(), 300, F.cross_entropy) for each in (kind, 0.1)
    ]
    assert losses[0] < 1.2 * losses[1]


@every_kind
def test_a_small_feature_beside_a_large_one_does_not_drive_the_steps_up(kind):
    x = noise(512, 2) * torch.tensor([1e-3, 1.0])
    y = (x @ torch.tensor([1e3, 1.0]) + noise(512, seed=1) > 0).long()
    assert fit(kind, built(lambda: nn.Linear(2, 2)), x, y, 400, F.cross_entropy) < 0.69


@every_kind
def test_an_adapter_with_a_small_scale_trains(kind):
    def make():
        up = nn.Linear(16, 32, bias=False)
        nn.init.zeros_(up.weight)
        return Formula(lambda own, x: own.up(own.down(x)) / 32, down=nn.Linear(32, 16, bias=False), up=up)

    x = noise(512, 32)
    y = x @ noise(32, 4, seed=1) @ noise(4, 32, seed=2) / 11
    assert fit(kind, built(make), x, y, 300) < 0.01 * y.var()


@every_kind
def test_a_sine_network_learns(kind):
    def make():
        layers = nn.ModuleList(nn.Linear(*sizes) for sizes in ((2, 64), (64, 64), (64, 64), (64, 1)))
        for layer, bound in zip(layers, [0.5] + [(6 / 64) ** 0.5 / 30] * 3, strict=True):
            nn.init.uniform_(layer.weight, -bound, bound)
        return Formula(sines, layers=layers)

    def sines(own, x):
        for layer in own.layers[:-1]:
            x = (30 * layer(x)).sin()
        return own.layers[-1](x)

    x = torch.cartesian_prod(*[torch.linspace(-1, 1, 24)] * 2)
    y = (9 * x[:, :1]).sin() * (7 * x[:, 1:]).cos()
    assert fit(kind, built(make), x, y, 300) < 0.05 * y.var()


@every_kind
@pytest.mark.parametrize(("start", "rows"), [(0.01, 512), (0.07, 512), (1.0, 512), (0.07, 16), (1.0, 16)])
def test_a_temperature_stays_positive_also_on_rows_that_are_learned_by_heart(kind, start, rows):
    def cosines(own, x):
        assert own.temperature > 0
        return F.normalize(own.body(x)) @ F.normalize(own.head.weight).T / own.temperature

    model = built(
        lambda: Formula(cosines, body=mlp(16, 8), head=nn.Linear(8, 4, False), temperature=torch.tensor(start))
    )
    assert fit(kind, model, *(each[:rows] for each in classes()), 250, F.cross_entropy) < 0.3


@pytest.mark.parametrize("holds", ["a clamp", "a decay", "a rate of 0"])
def test_a_gradient_that_keeps_pulling_in_vain_does_not_wind_helms_step_up(holds):
    param = nn.Parameter(torch.ones(3))
    optimizer = torchlopt.Helm([param], weight_decay=0.5 if holds == "a decay" else None)
    for step in range(400):
        optimizer.param_groups[0]["lr"] = 0.0 if holds == "a rate of 0" and 20 < step < 399 else 1.0
        param.grad = -torch.ones(3)
        optimizer.step()
        if holds == "a clamp":
            param.data.clamp_(max=2)
    assert optimizer.stats["0"]["step_size"] < 0.15 * param.max()


@pytest.mark.parametrize("kind", ["Helm", "KFAC"])
def test_noise_alone_does_not_make_the_weights_grow_ever_faster(kind):
    model, x = built(lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1))), noise(4096, 8)
    optimizer = torchlopt.Helm(model, weight_decay=0) if kind == "Helm" else torchlopt.KFAC(model, loss="mse")
    sizes = []
    train(
        model,
        optimizer,
        x,
        noise(4096, 1, seed=1),
        2000,
        after_step=lambda _: sizes.append(model[0].weight.norm().item()),
    )
    # A random walk goes twice as far in four times the steps.
    assert sizes[-1] < 3 * sizes[500]


def test_kfac_trains_a_parameter_that_only_the_loss_reads():
    model, x = built(lambda: nn.Linear(2, 1)), noise(1024, 2)
    model.log_variance, y = nn.Parameter(torch.zeros(1)), x[:, :1] + 3 * noise(1024, 1, seed=1)

    def negative_log_likelihood(mean, y):
        return ((y - mean).square() / model.log_variance.exp() + model.log_variance).mean()

    optimizer = torchlopt.KFAC(model, loss="mse")
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 400)
    with pytest.warns(UserWarning, match="has no curvature"):
        train(model, optimizer, x, y, 400, negative_log_likelihood, lambda _: schedule.step())
    assert model.log_variance.exp().item() == pytest.approx(9, rel=0.15)


def test_helms_decay_still_keeps_fresh_tables_from_learning_their_pairs_by_heart():
    """Each item is paired with one of its class, or in three cases of ten with any, and must pick it among eight."""

    def scores(own, rows):
        return (own.subjects(rows[:, :1]) * own.candidates(rows[:, 1:])).sum(2)

    rows = torch.randint(1000, (5000, 9), generator=seeded())
    is_related = torch.rand(5000, generator=seeded(1)) > 0.3
    rows[:, 1] = torch.where(is_related, rows[:, 1] // 50 * 50 + rows[:, 0] % 50, rows[:, 1])
    tables = [nn.Embedding.from_pretrained(noise(1000, 32, seed=seed) / 10, freeze=False) for seed in range(2)]
    model, first = Formula(scores, subjects=tables[0], candidates=tables[1]), torch.zeros(5000).long()
    fit("Helm", model, rows[:4500], first[:4500], 3000, F.cross_entropy)
    assert F.cross_entropy(model(rows[4500:]), first[4500:]) < math.log(8)


def test_a_convnet_that_has_learned_its_rows_by_heart_stops_growing():
    task = torchlopt.tasks.image_convnet(torchlopt.tasks.load_digits(), [16, 32], 32)
    model, key = task.make_module(seeded()), seeded()
    optimizer = torchlopt.Helm(model, 2300)
    for _ in range(1600):
        x, y = task.datasets.train(key)
        optimizer.zero_grad()
        task.loss_fn(model(x), y).backward()
        optimizer.step()
    assert max(param.detach().square().mean().sqrt() for param in model.parameters()) < 15


@pytest.mark.parametrize("rank", [2, 8])
def test_an_adapter_that_starts_at_zero_steps_no_farther_under_kfac_than_a_whole_layer_would(rank):
    def adapted():
        up = nn.Linear(rank, 256, bias=False)
        nn.init.zeros_(up.weight)
        return nn.Sequential(nn.Linear(256, rank, bias=False), up)

    model = built(adapted)
    train(model, torchlopt.KFAC(model, loss="mse"), noise(64, 256), 100 * noise(64, 256, seed=1), 1)
    # A tenth of torch's start for 256 inputs.
    assert 0 < model[1].weight.square().mean().sqrt() < 0.1 * (3 * 256) ** -0.5
