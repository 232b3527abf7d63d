"""The tasks that Helm is meta-trained on."""

import pytest
import torch
from omegaconf import OmegaConf

from tests.helpers import ROOT, seeded
from torchlopt.experiments import miniatures
from torchlopt.experiments.sweep import presets
from torchlopt.tasks import load_digits

STAGES = [OmegaConf.load(ROOT / f"conf/tasks/{name}.yaml") for name in ("helm2", "helm2_wide", "helm3")]


def sources(config):
    """The functions that load a config's data, and the models that it names."""
    if not OmegaConf.is_dict(config):
        return set()
    own = {config.get("model"), config.data._target_ if "data" in config else None} - {None}
    return own.union(*map(sources, config.values()))


def test_they_share_no_data_and_no_model_with_the_held_out_tasks():
    names = presets()["real_held_out"]["task"].split(",")
    held_out = set().union(*(sources(OmegaConf.load(ROOT / f"conf/task/{name}.yaml")) for name in names))
    assert len(held_out) == 4
    assert not any(held_out & sources(stage.train) for stage in STAGES)


def test_few_images_cuts_the_training_split_alone():
    whole = load_digits()
    few = miniatures.few_images(whole, 10)
    assert all(part.equal(full[:10]) for part, full in zip(few.train, whole.train, strict=True))
    assert few.valid is whole.valid


def test_made_up_ratings_can_be_fitted_down_to_their_noise():
    task = miniatures.ratings(users=20, items=10, width=4, rows=8192, std=0.3, batch_size=1024)
    model, key = task.make_module(seeded()), seeded(1)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(200):
        optimizer.zero_grad()
        (loss := task._loss_of(model, task.datasets.train(key))).backward()
        optimizer.step()
    assert loss.item() == pytest.approx(0.5**2, rel=0.15)


def test_the_heat_equations_derivatives_are_autograds():
    task = miniatures.heat_equation(width=5, layers=3, frequency=2.0)
    model, points = task.make_module(seeded()).double(), task.datasets.train(seeded())["points"].double()

    def u(x, t):
        values = torch.stack([x, t], 1)
        for layer in model.hidden:
            values = layer(values).tanh()
        return model.head(values)[:, 0]

    x, t = (each.clone().requires_grad_() for each in points.unbind(1))
    u_x, u_t = torch.autograd.grad(u(x, t).sum(), (x, t), create_graph=True)
    (u_xx,) = torch.autograd.grad(u_x.sum(), x)
    residuals = u_t - 0.05 * u_xx, u(x, 0 * t) - torch.sin(2 * torch.pi * x), u(x.sign(), t)
    torch.testing.assert_close(model(points), torch.stack(residuals).square())


@pytest.mark.parametrize("batch_size", [4096, None])
def test_a_made_up_line_is_exact_but_for_its_noise(batch_size):
    task = miniatures.curve(3, [], rows=4096, batch_size=batch_size, noise=0.1, target_scale=30.0)
    batch = task.datasets.train(seeded())
    x, y = (batch[name].flatten(0, -2).double() for name in ("input", "labels"))
    x = torch.cat([x, torch.ones_like(y)], 1)
    assert (x @ torch.linalg.lstsq(x, y).solution - y).std().item() == pytest.approx(3, rel=0.05)


def test_one_batch_is_always_the_same_rows_and_validates_on_others():
    splits = miniatures.one_batch(whole := load_digits(), rows=30).datasets
    assert all(splits.train(seeded(seed))[0][0].equal(whole.train[0][:30].flatten(1)) for seed in range(3))
    assert not splits.outer_valid(seeded())[0].equal(splits.train(seeded())[0])


def test_two_players_are_judged_by_the_distance_of_their_samples():
    task = miniatures.two_players(load_digits())
    model, batch = task.make_module(seeded()), task.datasets.outer_valid(seeded())
    model.sample = lambda count: batch["references"].flatten(0, 1).flip(0)
    assert task._loss_of(model, batch) < 1e-6 < task._loss_of(task.make_module(seeded()), batch)


@pytest.mark.slow
@pytest.mark.parametrize(("how", "trained"), [("text", 30), ("adapters", 8), ("labels", 30)])
def test_fine_tuning_starts_from_one_base_and_leaves_it_alone(how, trained):
    pytest.importorskip("tokenizers")
    task = miniatures.fine_tuned(how, pretraining_steps=3)
    first, second = (task.make_module(seeded(seed)) for seed in (0, 1))
    task._loss_of(first, task.datasets.train(seeded())).backward()
    assert sum(param.grad is not None for param in first.parameters()) == trained
    tables = [next(model.parameters()) for model in (first, second)]
    assert tables[0].equal(tables[1])
    assert tables[0].data_ptr() != tables[1].data_ptr()
