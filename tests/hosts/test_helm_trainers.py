"""`Helm` under a trainer is told the run's length, and gives the result of a plain loop that knew it."""

import copy
import csv

import pytest
import torch
from torch.utils.data import DataLoader

from tests.helpers import HELM2, random_theta
from tests.hosts.problem import BUILDERS, ROWS, STEPS, helm2, loss_on, make_model, rows_of, train
from torchlopt import KFAC, Helm

pytestmark = pytest.mark.slow
WEIGHTS = HELM2, random_theta(HELM2)


@pytest.fixture(scope="module")
def trainers():
    from tests.hosts import trainers

    return trainers


def plain(num_steps, extended_at=None, factors=(1,) * STEPS, optimizer_for=helm2):
    model = make_model()
    optimizer = optimizer_for(model, num_steps)
    for step, factor in enumerate(factors):
        if step == extended_at:
            optimizer.finish_in(STEPS - step)
        for group in optimizer.param_groups:
            group.update(lr=factor, initial_lr=factors[0])
        train(model, optimizer, [rows_of(step)])
    return list(model.parameters())


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("host", ["lightning", "hugging_face"])
@pytest.mark.parametrize("k", [1, 2])
def test_the_adapter_supplies_the_length(trainers, host, k, tmp_path):
    assert_same(trainers.HOSTS[host]("helm2", tmp_path, k=k), plain(STEPS))
    assert not plain(STEPS)[0].allclose(plain(None)[0])


@pytest.mark.parametrize("host", ["lightning", "hugging_face"])
def test_the_users_own_length_wins(trainers, host, tmp_path, monkeypatch):
    monkeypatch.setitem(trainers.BUILDERS, "helm2", lambda model: helm2(model, 50))
    assert_same(trainers.HOSTS[host]("helm2", tmp_path), plain(50))


@pytest.mark.parametrize(
    ("options", "own", "expected"),
    [
        ({"max_epochs": 4}, None, 4),
        ({"max_epochs": 4}, 2, 2),
        ({"max_epochs": 4, "max_steps": 9, "accumulate_grad_batches": 2}, None, 3),
        ({"max_epochs": 6, "limit_train_batches": 0.5}, None, 3),
        ({"max_epochs": 4, "limit_train_batches": 2}, None, None),
    ],
)
def test_lightning_supplies_the_passes_over_all_the_data(trainers, options, own, expected, monkeypatch):
    monkeypatch.setitem(trainers.BUILDERS, "helm2", lambda model: Helm(model, epochs=own))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = trainers.lightning.Trainer(**options, **quiet, accelerator="cpu", callbacks=[trainers.LossCallback()])
    trainer.fit(trainers.Lit("helm2", torch.float64, 0), trainers.loader(ROWS))
    assert trainer.optimizers[0].param_groups[0].get("epochs") == expected


def test_a_resumed_run_keeps_its_plan(trainers, tmp_path):
    assert_same(trainers.with_hugging_face("helm2", tmp_path, stop=3), plain(STEPS))


def test_a_finished_run_that_is_given_more_steps_goes_on(trainers, tmp_path):
    assert_same(trainers.with_lightning("helm2", tmp_path, stop=3), plain(3, extended_at=3))


@pytest.mark.parametrize("how", ["optimizers", "optimizer_cls_and_kwargs"])
def test_hugging_faces_default_rate_and_schedule_change_nothing(trainers, how, tmp_path):
    given = {"optimizers": lambda model: (helm2(model), None), "optimizer_cls_and_kwargs": (Helm, {"weights": WEIGHTS})}
    found = trainers.with_hugging_face("", tmp_path, arguments={"lr_scheduler_type": "linear"}, **{how: given[how]})
    assert_same(found, plain(STEPS))


def test_hugging_faces_weight_decay_spares_the_biases(trainers, tmp_path):
    def by_hand(model, num_steps):
        *hidden, head = (param for param in model.parameters() if param.dim() == 2)
        biases = [param for param in model.parameters() if param.dim() == 1]
        groups = [{"params": hidden}, {"params": [head], "output": True}, {"params": biases, "weight_decay": 0}]
        return Helm(groups, num_steps, weight_decay=0.5, weights=WEIGHTS)

    recipe = {"optimizer_cls_and_kwargs": (Helm, {"weights": WEIGHTS})}
    found = trainers.with_hugging_face("", tmp_path, arguments={"weight_decay": 0.5}, **recipe)
    assert_same(found, plain(STEPS, optimizer_for=by_hand))


def test_a_schedule_that_is_not_used_earns_a_warning(trainers, tmp_path):
    with pytest.warns(UserWarning, match="lr_scheduler_type"):
        found = trainers.with_hugging_face("helm2", tmp_path, arguments={"lr_scheduler_type": "cosine"})
    assert_same(found, plain(STEPS))


def test_with_no_adapter_hugging_faces_schedule_brings_an_open_run_to_rest(trainers, tmp_path, monkeypatch):
    monkeypatch.setattr(trainers, "LossTrainer", trainers.transformers.Trainer)
    found = trainers.with_hugging_face("helm2", tmp_path, arguments={"lr_scheduler_type": "linear"})
    assert_same(found, plain(None, factors=[1 - step / STEPS for step in range(STEPS)]))


@pytest.mark.parametrize("how", ["optimizers", "optimizer_cls_and_kwargs"])
def test_a_rate_that_the_user_set_limits_the_steps_under_its_schedule(trainers, how, tmp_path):
    given = {"optimizers": lambda model: (helm2(model), None), "optimizer_cls_and_kwargs": (Helm, {"weights": WEIGHTS})}
    arguments = {"learning_rate": 1e-5, "lr_scheduler_type": "linear"}
    found = trainers.with_hugging_face("", tmp_path, arguments=arguments, **{how: given[how]})
    assert_same(found, plain(None, factors=[1e-5 * (1 - step / STEPS) for step in range(STEPS)]))
    assert (found[0] - next(make_model().parameters())).square().mean().sqrt() < 1e-5 * (STEPS + 1) / 2


def test_kfac_gets_the_trainers_rate_and_decay(trainers, tmp_path):
    settings = {"loss": "mse", "estimation_mode": "ggn_exact"}
    arguments = {"learning_rate": 1e-3, "weight_decay": 0.5}
    found = trainers.with_hugging_face("", tmp_path, arguments=arguments, optimizer_cls_and_kwargs=(KFAC, settings))
    train(model := make_model(), KFAC(model, **settings, lr=1e-3, weight_decay=0.5), map(rows_of, range(STEPS)))
    assert_same(found, list(model.parameters()))


def test_lightning_tells_kfac_the_length_of_the_run(trainers, tmp_path, monkeypatch):
    settings = {"loss": "mse", "estimation_mode": "ggn_exact"}
    monkeypatch.setitem(BUILDERS, "untold", lambda model: KFAC(model, **settings))
    train(model := make_model(), KFAC(model, **settings, num_steps=STEPS), map(rows_of, range(STEPS)))
    assert_same(trainers.with_lightning("untold", tmp_path), list(model.parameters()))


@pytest.mark.parametrize("kind", [Helm, KFAC])
@pytest.mark.parametrize("freezes", [True, False])
def test_parameters_that_came_after_the_optimizer_are_named(trainers, kind, freezes, tmp_path):
    def built_too_early(model):
        optimizer = kind(model)
        model.requires_grad_(not freezes).adapter = torch.nn.Linear(2, 2)
        return optimizer, None

    with pytest.raises(ValueError, match=r"lacks 2 trainable parameters, such as 'adapter\.weight'"):
        trainers.with_hugging_face("", tmp_path, optimizers=built_too_early)


def test_an_optimizer_may_be_given_only_some_parameters(trainers, tmp_path):
    found = trainers.with_hugging_face("", tmp_path, optimizers=lambda model: (Helm([next(model.parameters())]), None))
    assert [not torch.equal(*pair) for pair in zip(found, make_model().parameters(), strict=True)][:2] == [True, False]


@pytest.mark.parametrize("end", [{"max_epochs": 2}, {"max_steps": 350}])
def test_under_manual_optimization_each_helm_ends_with_the_run(trainers, end):
    """They step three times in each batch, once in four batches, and in the second half alone."""
    counts = [lambda batch: 3, lambda batch: batch % 4 == 0, lambda batch: batch >= 50]

    class Players(trainers.lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.nets, self.automatic_optimization = torch.nn.ModuleList(make_model() for _ in counts), False

        def configure_optimizers(self):
            return [Helm(net) for net in self.nets]

        def training_step(self, _, number):
            for net, optimizer, count in zip(self.nets, self.optimizers(), counts, strict=True):
                for _ in range(count(50 * self.current_epoch + number)):
                    optimizer.zero_grad()
                    self.manual_backward(loss_on(net, rows_of(0)))
                    optimizer.step()

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = trainers.lightning.Trainer(**end, **quiet, accelerator="cpu", callbacks=[trainers.LossCallback()])
    trainer.fit(Players(), DataLoader(range(50)))
    for optimizer in trainer.optimizers:
        shared = optimizer.param_groups[0]["shared_state"]
        assert int(shared["model/end"]) == pytest.approx(int(shared["count"]), abs=2)


@pytest.mark.parametrize("host", ["lightning", "hugging_face"])
def test_multi_steps_passes_on_the_length_in_windows(trainers, host, tmp_path):
    assert_same(trainers.HOSTS[host]("helm2", tmp_path, wrapped=2), plain(STEPS))


def test_lightning_validates_saves_and_leaves_the_average_logs_step_sizes_and_resumes(trainers, tmp_path):
    lightning, validated = trainers.lightning.pytorch, []

    class Averaging(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.BatchNorm1d(5).double(), make_model())

        def configure_optimizers(self):
            return Helm(self.parameters(), average=True)

        def training_step(self, rows):
            return loss_on(self.net, rows)

        def validation_step(self, _):
            validated.append(copy.deepcopy(self.net.state_dict()))

    def fit(**resume):
        saving = lightning.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=STEPS, save_top_k=-1)
        options = {"logger": lightning.loggers.CSVLogger(tmp_path), "log_every_n_steps": 4, "num_sanity_val_steps": 0}
        trainer = lightning.Trainer(
            max_epochs=3, accelerator="cpu", callbacks=[trainers.LossCallback(), saving], **options
        )
        trainer.fit(model := Averaging(), DataLoader(range(STEPS * ROWS), ROWS), DataLoader([0]), **resume)
        return model.net.state_dict()

    result, net = fit(), Averaging().net
    helm = Helm(net, 3 * STEPS, epochs=3, average=True)
    helm.param_groups[-1]["output"] = False
    for epoch in range(3):
        train(net, helm, map(rows_of, range(STEPS)))
        saved = torch.load(tmp_path / f"step={STEPS * (epoch + 1)}.ckpt")["state_dict"]
        with helm.averaged():
            for found in (validated[epoch], saved, *[result] * (epoch == 2)):
                assert_same(list(found.values()), list(net.state_dict().values()))
    assert_same(fit(ckpt_path=tmp_path / f"step={2 * STEPS}.ckpt"), result)
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        assert [(row["step"], float(row["step_size"]) > 0) for row in csv.DictReader(file)] == [
            (str(step), True) for step in (3, 7, 11, 15)
        ]
