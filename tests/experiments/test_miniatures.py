"""The tasks that helm-v2 is meta-trained on."""

import pytest
import torch
from omegaconf import OmegaConf

from tests.helpers import ROOT, seeded
from torchlopt.experiments import miniatures
from torchlopt.experiments.sweep import presets
from torchlopt.tasks import load_digits

STAGES = [OmegaConf.load(ROOT / f"conf/tasks/{name}.yaml") for name in ("helm2", "helm2_wide")]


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
