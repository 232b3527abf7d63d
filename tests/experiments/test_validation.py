"""Validation during a run, metrics, and what `train` adds for large models."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.experiments.test_train import losses
from tests.helpers import assert_same, randn, seeded
from torchlopt import KFAC, tasks
from torchlopt.experiments import train_checkpoint
from torchlopt.experiments.batches import ShuffledBatches
from torchlopt.experiments.loop import Training
from torchlopt.experiments.results import Result
from torchlopt.experiments.validation import Validator
from torchlopt.tasks.data.batches import batches_of

METRICS = """
calls = []

def rows(outputs, targets):
    return len(targets)

def broken(outputs, targets):
    raise KeyError("no such column")

def tires(outputs, targets):
    calls.append(1)
    return 1 / (len(calls) < 3)

def undefined(outputs, targets):
    return float("nan")
"""
CPU = torch.device("cpu")


def result(folder="run"):
    return Result.load(Path(folder, "result.json"))


@pytest.fixture
def metrics(command, monkeypatch):
    Path("my_metrics.py").write_text(METRICS)
    monkeypatch.delitem(sys.modules, "my_metrics", raising=False)


@pytest.mark.parametrize("optimizer", ["schedule_free", "kfac"])
def test_validating_changes_no_loss(command, optimizer):
    line = f"train task=digits_convnet optimizer={optimizer} steps=10 valid_batches=2"
    for points in (1, 5):
        command(f"{line} valid_points={points} out={points}")
    assert losses("1") == losses("5")
    curve = result("5").validation["valid_loss"]
    assert ([point[0] for point in curve], curve[-1][2]) == ([2, 4, 6, 8, 10], result("1").valid_loss)


def test_accuracy_counts_each_validation_row_once():
    x, y = torch.eye(3)[[0, 1, 2, 2, 0, 1, 1]], torch.tensor([0, 1, 2, 0, 0, 2, 1])
    task = tasks.ModuleTask(nn.Linear(3, 3), nn.functional.cross_entropy, (x, y), 2, valid_data=(x, y))
    (model := nn.Linear(3, 3, False)).weight.data.copy_(torch.eye(3))
    scores = Validator(task, model, 9, ["accuracy", "perplexity"], distinct=True).scores()
    loss = math.log(math.e + 2) - 5 / 7
    assert scores == pytest.approx({"valid_loss": loss, "accuracy": 5 / 7, "perplexity": math.exp(loss)})


def test_rmse_counts_each_validation_row_once():
    x, y = randn(7, 2).float(), torch.zeros(7, 2)
    task = tasks.ModuleTask(nn.Linear(2, 2), nn.functional.l1_loss, (x, y), 3, valid_data=(x, y))
    (model := nn.Linear(2, 2, False)).weight.data.copy_(torch.eye(2))
    wanted = {"valid_loss": x.abs().mean().item(), "rmse": x.square().mean().sqrt().item()}
    assert Validator(task, model, 9, ["rmse"], distinct=True).scores() == pytest.approx(wanted)


def test_clipping_bounds_the_norm_of_a_step():
    task = tasks.ModuleTask(nn.Linear(2, 2), nn.functional.mse_loss, (randn(7, 2).float(), torch.full((7, 2), 99.0)))
    before = nn.utils.parameters_to_vector((model := task.make_module(seeded())).parameters())
    Training(task, model, torch.optim.SGD(model.parameters(), 1.0), None, 0, clip=0.5).advance(1)
    assert (nn.utils.parameters_to_vector(model.parameters()) - before).norm().item() == pytest.approx(0.5)


def test_a_decoders_accuracy_is_of_the_next_token():
    from tests.meta.test_real_models import gpt2

    model, ids = gpt2().eval(), torch.ones(1, 1).long()
    for _ in range(5):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
    ids[0, -1] = (ids[0, -1] + 1) % 30
    data = {"input_ids": ids, "labels": ids}
    with torch.no_grad():
        assert (
            Validator(tasks.ModuleTask(model, None, data, valid_data=data), model, 1, ["accuracy"]).scores()["accuracy"]
            == 0.8
        )


def test_a_users_metric_gets_all_rows_and_is_logged(command, metrics, scalars, capsys):
    command("train steps=4 valid_points=2 rank_by=best_accuracy metrics=[min:my_metrics.rows] out=run")
    assert scalars("run")["valid/my_metrics.rows"] == [250, 250]
    assert (result().validation.keys(), list(result().inputs)) == (
        {"valid_loss", "accuracy", "min:my_metrics.rows"},
        ["my_metrics.py"],
    )
    assert ", accuracy 0." in capsys.readouterr().out


@pytest.mark.parametrize(("name", "message"), [("tires", "raised ZeroDivisionError"), ("undefined", "gave nan")])
def test_a_metric_that_fails_later_costs_no_run_and_warns_once(command, metrics, capsys, name, message):
    command(f"train steps=6 valid_points=3 metrics=[max:my_metrics.{name}] out=run")
    assert (result().status, len(result().validation["valid_loss"])) == ("finished", 3)
    assert capsys.readouterr().out.count(f"The metric my_metrics.{name} {message}") == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("metrics=[max:my_metrics.broken]", "my_metrics.broken raised KeyError: 'no such column'"),
        ("metrics=[max:my_metrics.absent]", "my_metrics.absent cannot be imported"),
        ("metrics=[f1]", "There is no metric 'f1'.*max:module.name"),
        ("rank_by=best_train_loss", "cannot be ranked by 'best_train_loss'"),
        ("task=diabetes_mlp rank_by=accuracy", "Accuracy needs classes"),
        ("rank_by=rmse", "rmse needs a real target"),
        ("clip=0", "clip"),
        ("optimizer=adamw optimizer.tune=[eps]", "cannot tune 'eps'"),
        ("autocast=float16", "autocast must be null or bfloat16"),
        ("parallel=zero", "parallel must be one of"),
        ("accumulate=0", "accumulate"),
    ],
)
def test_a_bad_setting_is_named_before_the_run(command, metrics, line, message):
    with pytest.raises(SystemExit, match=message):
        command(f"train {line} out=run")
    assert not Path("run").exists()


def test_a_missing_extra_is_named(command, monkeypatch):
    for package in ("prodigyopt", "pytorch_optimizer", "transformers", "tokenizers"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(SystemExit, match=r"needs prodigyopt.*pip install \"\.\[baselines\]\""):
        command("train optimizer=prodigy out=run")
    with pytest.raises(SystemExit, match=r"needs tokenizers.*\[models\]"):
        command("train task=gpt2_code out=run")


@pytest.mark.parametrize("data", [(torch.arange(10),) * 2, [(torch.tensor(row),) * 2 for row in range(10)]])
def test_the_ranks_share_each_pass_over_the_rows(data):
    ranks = [ShuffledBatches(batches_of(data, 3), CPU, 0, rank, 2) for rank in range(2)]
    rows = torch.cat([next(each)[0] for _ in range(4) for each in ranks]).tolist()
    assert sorted(rows[:10]) == sorted(rows[10:20]) == list(range(10))
    assert rows[:10] != rows[10:20]


@pytest.mark.parametrize(
    "make",
    [
        lambda model: torch.optim.AdamW(model.parameters(), 0.01),
        lambda model: KFAC(model, loss="mse", estimation_mode="ggn_exact"),
    ],
    ids=["adamw", "kfac"],
)
def test_accumulated_batches_equal_one_large_one(make):
    def trained(batch_size, accumulate):
        task = tasks.ModuleTask(
            lambda: nn.Linear(3, 2).double(), nn.MSELoss(), (randn(48, 3), randn(48, 2, seed=1)), batch_size
        )
        model = task.make_module(seeded())
        return Training(task, model, make(model), None, 0, accumulate=accumulate, shuffle=True).advance(4)

    assert trained(4, 3) == pytest.approx(trained(12, 1), rel=1e-9)


def test_autocast_rounds_the_loss_a_little_and_makes_another_problem(command):
    command("train steps=3 out=run")
    command("train steps=3 autocast=bfloat16 out=half")
    assert losses() != losses("half") == pytest.approx(losses(), rel=0.01)
    assert result().problem != result("half").problem


@pytest.mark.parametrize(
    "options",
    [
        *(f"optimizer={name}" for name in ("muon", "soap", "schedule_free", "prodigy", "kfac", "helm", "learned")),
        "shuffle=true accumulate=2",
    ],
)
def test_a_stopped_run_resumes_to_the_same_bits(command, monkeypatch, options):
    line = f"train task=diabetes_mlp task.dropout=0.2 steps=13 valid_batches=1 log_every=3 checkpoint_every=5 {options}"
    command(f"{line} out=whole")
    advance, steps = Training.advance, []

    def counted(self, count):
        steps.append(count)
        if sum(steps) == 8:
            raise KeyboardInterrupt
        return advance(self, count)

    monkeypatch.setattr(Training, "advance", counted)
    with pytest.raises(SystemExit):
        command(f"{line} out=run")
    command(f"{line} out=run")
    assert (sum(steps), losses()) == (8 + 13 - 5, losses("whole"))
    values = [
        [point[::2] for point in (*run.curve, *run.validation["valid_loss"])] for run in (result(), result("whole"))
    ]
    assert values[0] == values[1]
    assert [path.name for path in Path("run/checkpoints").glob("step*")] == ["step-13-rank-0.safetensors"]
    with pytest.raises(SystemExit, match="seed was 0 and is now 1"):
        command(f"{line} seed=1 out=run")


def test_a_checkpoint_keeps_containers_and_refuses_objects(tmp_path):
    state = {3: (None, 1.5, "a", [torch.ones(2)]), "dict": {"tensor": True}}
    train_checkpoint.save(tmp_path, 1, state, {})
    with pytest.raises(ValueError, match=r"state's 3/0 is a \w*Path"):
        train_checkpoint.save(tmp_path, 2, {3: [tmp_path]}, {})
    assert_same(found := train_checkpoint.load(tmp_path, {}, nn.Linear(1, 1)), state)
    assert type(found[3]) is tuple
    (tmp_path / "checkpoints/latest.json").write_text(json.dumps({"step": "../x"}))
    with pytest.raises(ValueError, match=r"latest\.json.*damaged"):
        train_checkpoint.load(tmp_path, {}, nn.Linear(1, 1))
