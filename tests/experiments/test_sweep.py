"""Sweeps, as processes of their own."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.experiments.test_processes import wait_until
from torchlopt.experiments.results import Result
from torchlopt.experiments.workers import is_alive

pytestmark = pytest.mark.slow

SWEEP = "sweep task=diabetes_mlp optimizer=adam,kfac lr_factor=0.01,1 seed=0,1 steps=40 hydra.launcher.n_jobs=2"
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
    assert [process.communicate(timeout=300)[1] for process in [start(line, tmp_path) for _ in range(2)]] == ["", ""]
    assert len(files(tmp_path)) == len(list(tmp_path.rglob("events.*"))) == 2


def test_a_run_that_diverges_or_crashes_is_recorded_and_the_sweep_goes_on(tmp_path, fragile):
    process = start(f"{fragile} optimizer.fault=raises,dies,diverges,none hydra.launcher.n_jobs=2", tmp_path)
    assert "out of ideas" in process.communicate(timeout=300)[1]
    assert process.returncode == 1
    ends = {run.config["optimizer"]["fault"]: run.status for run in map(Result.load, files(tmp_path))}
    assert ends == {"raises": "crashed", "dies": "crashed", "diverges": "diverged", "none": "finished"}
    assert (tmp_path / "out/report.csv").read_text().splitlines()[1].endswith(",1,2")
