"""`torchlopt train` on the suite, with each baseline, and on a user's own model and data."""

import collections
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from tests.helpers import ROOT, assert_same, randn, seeded
from tests.kfac.forms import built
from torchlopt.experiments.batches import epochs_in
from torchlopt.experiments.muon import Muon
from torchlopt.experiments.optimizers import build_optimizer, build_schedule
from torchlopt.experiments.results import Result
from torchlopt.experiments.sweep import suite
from torchlopt.tasks.data.batches import TensorBatches
from torchlopt.tasks.text import windows

MODULE = """
import torch

def net(inputs, outputs):
    return torch.nn.Sequential(torch.nn.Linear(inputs, 16), torch.nn.Tanh(), torch.nn.Linear(16, outputs))

class Lines(torch.utils.data.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, row):
        return torch.tensor([row / 25 - 1, 1.0]), torch.tensor([row / 10])
"""
OWN = """
_target_: torchlopt.tasks.own_task
model: {_target_: my_model.net, _partial_: true, inputs: 2, outputs: 1}
loss: mse
data: """
DATA = {
    "csv": "{_target_: torchlopt.tasks.load_csv, path: table.csv, target: y}",
    "npz": "{_target_: torchlopt.tasks.load_npz, path: table.npz}",
    "dataset": "{_target_: my_model.Lines}",
}


def losses(folder="run"):
    return json.loads(Path(folder, "losses.json").read_text())


@pytest.fixture
def own_files(command):
    x = randn(60, 2).numpy()
    np.savez("table.npz", x=x, y=x.sum(1, keepdims=True))
    np.savetxt("table.csv", np.c_[x, x.sum(1)], delimiter=",", header="a,b,y", comments="")
    Path("notes.txt").write_text("to be or not to be\n" * 50)
    Path("my_model.py").write_text(MODULE)
    Path("mine/task").mkdir(parents=True)
    for name, data in DATA.items():
        Path(f"mine/task/own_{name}.yaml").write_text(OWN + data)


def test_the_small_tiers_presets_keep_their_tasks():
    assert collections.Counter(suite().values()) == {"training": 4, "validation": 4, "held_out": 8}


def test_the_held_out_tasks_share_no_data_and_no_model_with_any_other():
    configs = [OmegaConf.load(path) for path in (ROOT / "conf/task").glob("*.yaml")]

    def parts(is_held_out):
        own = [each for each in configs if (OmegaConf.select(each, "benchmark.role") == "held_out") == is_held_out]
        models = {each.get("model") or each.get("architecture") or each._target_ for each in own}
        return models | {each.data._target_ for each in own if "data" in each}

    assert len(parts(True)) > 5
    # A plain MLP, of another size on each table.
    assert parts(True) & parts(False) == {"torchlopt.tasks.table_mlp"}


@pytest.mark.parametrize("task", suite())
def test_each_task_of_the_suite_trains(command, task):
    if task.startswith("fashion") and not Path("/usr/share/datasets/fashion-mnist").exists():
        pytest.skip("Fashion-MNIST is not installed")
    command(f"train task={task} steps=30 valid_batches=2 out=run")
    result = Result.load(Path("run/result.json"))
    assert (result.task, result.status) == (task, "finished")
    assert result.valid_loss < math.inf
    assert np.mean(losses()[-8:]) < np.mean(losses()[:3])


@pytest.mark.parametrize(
    "optimizer",
    ["sgd", "adamw", "muon", "soap", "schedule_free", "prodigy", "kfac", "kfac_adaptive", "helm", "learned"],
)
def test_each_optimizer_trains_from_the_same_start(command, optimizer):
    command(f"train optimizer={optimizer} steps=60 out=run")
    command("train steps=1 out=adam")
    assert losses()[0] == losses("adam")[0]
    assert Result.load(Path("run/result.json")).train_loss < 0.7 * losses()[0]


@pytest.mark.parametrize(
    "line",
    [
        *(f"task=own_{name} optimizer=kfac --config-dir mine" for name in DATA),
        "task=csv task.data.path=table.csv task.data.target=y",
        "task=npz task.data.path=table.npz",
        "task=text task.data.path=notes.txt task.context=8 task.width=16 optimizer.lr=0.02",
    ],
)
def test_a_users_model_and_data_train(command, own_files, line):
    command(f"train steps=40 out=run {line}")
    assert Result.load(Path("run/result.json")).train_loss < 0.5 * losses()[0]


def test_a_users_model_and_data_meta_train(command, own_files, scalars):
    Path("mine/tasks").mkdir()
    Path("mine/tasks/own.yaml").write_text(
        "defaults:\n  - /task@train.first: own_csv\n  - /task@held_out.other: own_npz"
    )
    command("meta-train tasks=own steps=2 episodes.max_length=4 episodes.num_tasks=2 out=run --config-dir mine")
    assert {"Sequential/mean_loss", "held_out/other"} <= scalars("run").keys()


@pytest.mark.parametrize("change", ["task.model.inputs=3", "task.model.outputs=2", "task.loss=cross_entropy"])
def test_a_model_that_does_not_fit_the_data_is_refused(command, own_files, change):
    with pytest.raises(SystemExit, match=r"do not fit a batch of torch.float32 \(64, 2\)"):
        command(f"train task=own_csv {change} out=run --config-dir mine")
    assert not Path("run").exists()


def test_a_run_records_its_setting(command):
    command("train steps=3 seed=4 lr_factor=10 out=run")
    result = Result.load(Path("run/result.json"))
    assert (result.config["seed"], result.config["optimizer"]["lr"]) == (4, 0.03)
    assert result.environment["versions"]["torch"] == torch.__version__
    assert result.environment["threads"] == torch.get_num_threads()
    assert [point[2] for point in result.curve] == losses()


def test_the_cosine_schedule_is_a_warm_up_and_then_torchs():
    schedule, optimizer = build_schedule({"schedule": "cosine"}, 100), torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 95), [0.2, 0.4, 0.6, 0.8, 1]
    for _ in range(95):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert list(map(schedule, range(100))) == pytest.approx(expected)


def test_the_muon_baseline_is_torchs_on_hidden_matrices_and_adamw_on_the_rest():
    def stepped(make):
        model = built(lambda: nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 2))).float()
        before, key = [param.detach().clone() for param in model.parameters()], seeded()
        for param in model.parameters():
            param.grad = torch.randn(param.shape, generator=key)
        for optimizer in make(model):
            optimizer.step()
        return [param.detach() - old for param, old in zip(model.parameters(), before, strict=True)]

    def by_hand(model):
        hidden, *rest = model.parameters()
        muon = torch.optim.Muon([hidden], 1.0, 0.0, adjust_lr_fn="match_rms_adamw")
        return muon, torch.optim.AdamW(rest, 1.0, weight_decay=0, fused=True)

    ours, theirs = stepped(lambda model: [Muon(model, 1.0)]), stepped(by_hand)
    # torch rounds to bfloat16.
    torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=0.02)
    assert_same(ours[1:], theirs[1:])


def test_muon_gives_embeddings_and_the_head_their_own_rate_and_each_expert_its_own_root():
    class Model(nn.Module):
        def __init__(self, stacked):
            super().__init__()
            self.table, values = nn.Embedding(3, 4), torch.zeros(2, 4, 6)
            self.experts = nn.ParameterList([values] if stacked else list(values.clone()))
            self.head = nn.Linear(4, 2)

    def steps(stacked, factor):
        model, grads = Model(stacked), randn(2, 4, 6).float()
        for param in model.parameters():
            param.data.zero_()
            param.grad = torch.ones_like(param)
        for param, grad in zip(model.experts, [grads] if stacked else grads, strict=True):
            param.grad = grad
        Muon(model, 0.1, embedding_lr_factor=factor).step()
        outer = [float(param.data.mean()) for param in (model.table.weight, model.head.weight, model.head.bias)]
        return outer, torch.stack(list(model.experts)).reshape(2, 4, 6).detach()

    assert steps(True, 4)[0] == pytest.approx([-0.4, -0.4, -0.1])
    assert_same(steps(True, 4)[1], steps(False, 1)[1])


def test_muon_leaves_the_first_convolution_to_adamw_also_after_loading_a_state_in_which_it_had_it():
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Conv2d(2, 2, 2), nn.Linear(2, 1), nn.Linear(1, 2))
    for param in model.parameters():
        param.data.zero_()
        param.grad = randn(*param.shape).float()
    saved = (optimizer := Muon(model, 0.1, embedding_lr_factor=2)).state_dict()
    optimizer.load_state_dict(saved | {"state": {0: {"momentum_buffer": torch.ones(2, 1, 2, 2)}}})
    optimizer.step()
    is_adamws = [torch.allclose(layer.weight, -0.2 * layer.weight.grad.sign()) for layer in model]
    assert is_adamws == [True, False, True, True]


@pytest.mark.parametrize("name", ["torch.optim.AdamW", "torchlopt.experiments.muon.Muon"])
@pytest.mark.parametrize("decay_vectors", [False, True])
def test_weight_decay_can_spare_vectors(name, decay_vectors):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    for param in model.parameters():
        param.data.fill_(1)
        param.grad = torch.zeros_like(param)
    config = OmegaConf.create({"_target_": name, "lr": 0.5, "weight_decay": 1.0, "decay_vectors": decay_vectors})
    build_optimizer(config, None, model).step()
    assert [param.mean().item() for param in model.parameters()] == [0.5, 0.5 if decay_vectors else 1] * 2


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("linear", lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 38)),
        ("cosine_to_tenth", lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 38, 0.1)),
        ("constant_with_warmup", lambda optimizer: torch.optim.lr_scheduler.ConstantLR(optimizer, 1)),
    ],
)
def test_a_schedule_is_torchs_after_its_warm_up(name, theirs):
    scheduler, wanted = theirs(optimizer := torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0)), [0.5, 1]
    for _ in range(38):
        wanted += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert list(map(build_schedule(OmegaConf.create({"schedule": name}), 40), range(40))) == pytest.approx(wanted)


def test_what_helm_chose_is_logged(command, scalars):
    command("train task=digits_mlp steps=20 log_every=10 optimizer=helm optimizer.weight_decay=0.25 out=run")
    logged = scalars("run")
    sizes = [values for tag, values in logged.items() if tag.startswith("step_size/")]
    assert len(sizes) >= 4
    assert all(first > second > 0 for first, second in sizes)
    assert {value for tag in logged if tag.startswith("weight_decay/") for value in logged[tag]} == {0.25}


def test_the_epochs_of_a_run_count_rows_or_for_a_text_its_tokens():
    assert epochs_in(TensorBatches((torch.zeros(100, 8), torch.zeros(100)), 10), 35) == 3.5
    assert epochs_in(TensorBatches(windows(torch.zeros(1008), 8), 10), 25) == 2
    assert epochs_in(lambda key: torch.zeros(10), 1000) == 1


def test_helm_is_told_the_epochs_with_the_length(command):
    def run(options):
        command(f"train task=digits_mlp steps=120 optimizer=helm out=run {options}")
        return losses()

    assert run("") != run("+optimizer.epochs=1")
    assert run("optimizer.num_steps=null") == run("optimizer.num_steps=null +optimizer.epochs=1")


def test_the_saved_config_of_a_searchs_trial_or_of_several_ranks_runs_again(command, tmp_path):
    command("train task=digits_mlp steps=5 out=run")
    with Path("run/config.yaml").open("a") as file:
        file.write("extends: lr\nranks: 2\n")
    command(f"train --config-path {tmp_path}/run --config-name config out=again hydra.run.dir=again")
    assert losses("again") == losses("run")
