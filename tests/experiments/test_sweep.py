"""Sweeps, as processes of their own."""

import csv
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.experiments.test_processes import wait_until
from tests.helpers import randn, seeded
from torchlopt import learned
from torchlopt.experiments.results import Result
from torchlopt.experiments.workers import is_alive

pytestmark = pytest.mark.slow

SWEEP = "sweep task=diabetes_mlp optimizer=adam,kfac lr_factor=0.01,1 seed=0,1 steps=40 hydra.launcher.n_jobs=2"
SWEEP += " rank_by=train_loss max_extensions=0"
FRAGILE = """
import os, signal, time, torch

def make(params, lr, fault):
    if fault == "raises":
        raise RuntimeError("out of ideas")
    if fault == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hangs":
        open("started", "w").close()
        time.sleep(600)
    return torch.optim.SGD(params, 1e9 if fault == "diverges" else lr)
"""


def start(line, folder):
    command = [sys.executable, "-m", "torchlopt.experiments", *line.split(), "--out", "out"]
    # A shell's background jobs ignore Ctrl-C, and their children would inherit that.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(command, cwd=folder, start_new_session=True, stderr=subprocess.PIPE, text=True)
    finally:
        signal.signal(signal.SIGINT, handler)


def files(folder):
    return sorted(folder.glob("out/*/*/*/result.json"))


def losses(folder):
    return {path.relative_to(folder): path.with_name("losses.json").read_text() for path in files(folder)}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    process = start(SWEEP, folder := tmp_path_factory.mktemp("unbroken"))
    assert (process.communicate(timeout=300)[1], process.returncode) == ("", 0)
    return folder


def test_the_first_seed_tunes_and_the_others_repeat_the_best(unbroken):
    runs = [
        (run.optimizer, run.config["optimizer"]["lr"], run.config["seed"]) for run in map(Result.load, files(unbroken))
    ]
    tuning = [("adam", 3e-5, 0), ("adam", 0.003, 0), ("kfac", 0.001, 0), ("kfac", 0.1, 0)]
    assert sorted(runs) == sorted([*tuning, ("adam", 0.003, 1), ("kfac", 0.1, 1)])
    assert len(set(losses(unbroken).values())) == 6
    assert "is the highest of its grid" in (unbroken / "out/report.html").read_text()


def test_a_killed_sweep_resumes_to_the_same_losses_and_repeats_no_run(unbroken, tmp_path):
    wait_until(process := start(SWEEP, tmp_path), lambda: len(files(tmp_path)) >= 2)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    finished = {path: path.stat().st_mtime_ns for path in files(tmp_path)}
    assert len(finished) < 6
    start(SWEEP, tmp_path).communicate(timeout=300)
    assert losses(tmp_path) == losses(unbroken)
    assert {path: path.stat().st_mtime_ns for path in finished} == finished


def test_submitit_gives_the_same_losses(unbroken, tmp_path):
    line = "sweep task=diabetes_mlp optimizer=adam lr_factor=1 seed=0,1 steps=40 hydra/launcher=submitit_local"
    start(line, tmp_path).communicate(timeout=300)
    assert len(files(tmp_path)) == 2
    assert losses(tmp_path).items() <= losses(unbroken).items()


@pytest.fixture
def fragile(tmp_path):
    (tmp_path / "fragile.py").write_text(FRAGILE)
    Path(tmp_path / "mine/optimizer").mkdir(parents=True)
    (tmp_path / "mine/optimizer/fragile.yaml").write_text("{_target_: fragile.make, lr: 0.01, fault: none}")
    return "sweep task=diabetes_mlp optimizer=fragile lr_factor=1 seed=0 steps=20 --config-dir mine"


@pytest.mark.parametrize(
    ("number", "launcher"),
    [
        (signal.SIGINT, "hydra.launcher.n_jobs=2"),
        (signal.SIGTERM, "hydra.launcher.n_jobs=1"),
        (signal.SIGKILL, "hydra.launcher.n_jobs=2"),
        (signal.SIGTERM, "hydra/launcher=submitit_local"),
    ],
)
def test_a_stopped_sweep_leaves_no_process_and_no_traceback(tmp_path, fragile, number, launcher):
    wait_until(process := start(f"{fragile} optimizer.fault=hangs {launcher}", tmp_path), (tmp_path / "started").exists)
    workers, deadline = psutil.Process(process.pid).children(recursive=True), time.monotonic() + 30
    # A terminal sends Ctrl-C to the whole group.
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    while (left := list(filter(is_alive, workers))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for worker in left:
        worker.kill()
    message = process.communicate(timeout=30)[1]
    assert (bool(workers), left, files(tmp_path)) == (True, [], [])
    if number != signal.SIGKILL:
        assert (process.returncode, message.splitlines()[1:]) == (128 + number, [])


def test_two_sweeps_in_one_folder_share_the_runs(tmp_path):
    line = "sweep task=diabetes_mlp optimizer=adam lr_factor=0.1,1 seed=0 steps=40 hydra.launcher.n_jobs=1"
    line += " max_extensions=0"
    assert [process.communicate(timeout=300)[1] for process in [start(line, tmp_path) for _ in range(2)]] == ["", ""]
    assert len(files(tmp_path)) == len(list(tmp_path.rglob("events.*"))) == 2


def test_a_run_that_diverges_or_crashes_is_recorded_and_the_sweep_goes_on(tmp_path, fragile):
    process = start(f"{fragile} optimizer.fault=raises,dies,diverges,none hydra.launcher.n_jobs=2", tmp_path)
    assert "out of ideas" in process.communicate(timeout=300)[1]
    assert process.returncode == 1
    ends = {run.config["optimizer"]["fault"]: run.status for run in map(Result.load, files(tmp_path))}
    assert ends == {"raises": "crashed", "dies": "crashed", "diverges": "diverged", "none": "finished"}
    rows = csv.DictReader((tmp_path / "out/report.csv").read_text().splitlines())
    counts = {row["optimizer"][15:-1]: row["diverged"] + row["crashed"] for row in rows}
    assert counts == {"dies": "01", "diverges": "10", "none": "00", "raises": "01"}


def test_one_command_compares_helm_ones_own_weights_kfac_and_adamw_by_accuracy(tmp_path, command, capsys):
    x = randn(80, 2)
    (tmp_path / "t.csv").write_text("a,b,kind\n" + "".join(f"{a},{b},{'xy'[a > b]}\n" for a, b in x.tolist()))
    learned.save(tmp_path / "mine.safetensors", learned.LearnableSGD(1e-4), learned.LearnableSGD(1e-4).init(seeded()))
    line = "sweep task=csv task.data.path=t.csv task.data.target=kind rank_by=accuracy steps=20 lr_factor=1,2 seed=0,1"
    line += " max_extensions=1 hydra.launcher.n_jobs=1 optimizer.eps=1e-8,1e-6 --baseline kfac"
    learned.save(tmp_path / "helms.safetensors", *learned.load("helm-v2"))
    command(f"{line} optimizer=helm,helms.safetensors,mine.safetensors,kfac,adamw --out out")
    rows = {row["optimizer"]: row for row in csv.DictReader(Path("out/report.csv").read_text().splitlines())}
    untuned = ["helm", "helms.safetensors", "mine.safetensors"]
    assert rows.keys() == {*untuned, "kfac", "adamw (eps=1e-08)", "adamw (eps=1e-06)"}
    assert [rows[name]["trials"] for name in untuned] == ["1"] * 3
    assert rows["helms.safetensors"]["validation loss"] == rows["helm"]["validation loss"]
    assert float(rows["mine.safetensors"]["accuracy"]) < 0.8 < float(rows["kfac"]["accuracy"])
    assert ({row["seeds"] for row in rows.values()}, float(rows["kfac"]["speed-up in steps"])) == ({"2"}, 1)

    command("report out --export done.jsonl.gz")
    capsys.readouterr()
    command(f"{line} optimizer=kfac,adamw,sgd --against done.jsonl.gz --out new")
    assert {
        printed.split()[1]
        for printed in capsys.readouterr().out.splitlines()
        if printed.startswith("csv ") and "seed=" in printed
    } == {"sgd"}
    assert "helms.safetensors" in Path("new/report.csv").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("rank_by=max:my_metric.broken", "my_metric.broken raised KeyError"),
        ("task=pythia_finetune task.model=./absent", "The model ./absent cannot be loaded"),
    ],
)
def test_a_fault_in_every_run_is_said_once_and_the_finished_runs_stay(tmp_path, command, capfd, change, message):
    (tmp_path / "my_metric.py").write_text("def broken(outputs, targets):\n    raise KeyError(1)\n")
    line = "sweep task=diabetes_mlp optimizer=adam lr_factor=1 seed=0,1 steps=5 hydra.launcher.n_jobs=1 --out out"
    command(line)
    before = {path: path.read_bytes() for path in files(tmp_path)}
    with pytest.raises(SystemExit, match=message):
        command(f"{line} {change}")
    assert message not in "".join(capfd.readouterr())
    assert {path: path.read_bytes() for path in before} == before
    assert message in Path("out/report.html").read_text()
