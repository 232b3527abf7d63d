"""What is in an output folder is never lost, trusted with code, or taken for the result of other data."""

import argparse
import json
import os
import threading
from pathlib import Path

import pytest

from tests.experiments.test_commands import TINY
from tests.helpers import random_theta
from torchlopt import learned
from torchlopt.experiments import jobs
from torchlopt.experiments.folders import locked
from torchlopt.experiments.results import Result

CSV = "task=csv task.data.path=t.csv task.data.target=y"
RUNS = f"train -m {CSV} steps=2 valid_batches=1 out=s"


def write_table(slope=0.3):
    Path("t.csv").write_text("a,y\n" + "".join(f"{row},{row * slope}\n" for row in range(20)))


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.fixture
def swept(command, monkeypatch):
    """The result of a sweep's one run. Runs stay in this process, which saves seconds."""
    monkeypatch.setattr(jobs, "_run_in_a_process", lambda result, folder: jobs.run.train(result, folder, True))
    write_table()
    command(RUNS)
    return next(Path("s").rglob("result.json"))


def edit(path, change):
    change(values := json.loads(path.read_text()))
    path.write_text(json.dumps(values))


@pytest.mark.parametrize("rate", [{"_target_": "os.mkdir", "path": "ran"}, "${oc.env:HOME}", float("nan")])
def test_only_a_number_passes_from_a_result_into_a_config(command, swept, rate):
    edit(swept, lambda values: values["config"]["optimizer"].update(lr=rate))
    with pytest.raises(SystemExit, match=r"lr in .*result\.json is not valid"):
        command(f"{RUNS} lr_factor=best seed=1")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "line", [RUNS, f"{RUNS} optimizer=sgd", f"sweep {CSV} hydra/launcher=basic optimizer=adam lr_factor=1 --out s"]
)
def test_a_sweep_refuses_to_go_on_with_other_data(command, swept, line, threads):
    before = contents(swept.parent)
    write_table(0.4)
    with pytest.raises(SystemExit, match=r"t\.csv has changed"):
        command(line)
    write_table()
    command(RUNS)
    assert (contents(swept.parent), list(Path("s").rglob("*.html"))) == (before, [])


def test_a_sweep_refuses_to_go_on_with_other_weights(command, swept):
    line, rule = f"{RUNS} optimizer=learned optimizer.weights=meta", learned.MLP(2, 1)
    learned.save("meta/weights.safetensors", rule, random_theta(rule))
    command(line)
    learned.save("meta/weights.safetensors", rule, {name: -value for name, value in random_theta(rule).items()})
    with pytest.raises(SystemExit, match=r"weights\.safetensors has changed"):
        command(line)


def test_a_result_without_checksums_resumes_and_warns_of_newer_data(command, swept, capsys):
    edit(swept, lambda values: values.pop("inputs"))
    os.utime(swept, (0, 0))
    command(RUNS)
    assert swept.stat().st_mtime == 0
    assert "t.csv is newer than" in capsys.readouterr().err


@pytest.mark.slow
def test_a_report_warns_of_changed_data_and_code(command, capsys):
    Path("mine.py").write_text("from torch.optim import Adam\n")
    for slope in (0.3, 0.4):
        write_table(slope)
        command(f"train {CSV} steps=2 optimizer._target_=mine.Adam out=runs/{slope}")
    Path("mine.py").write_text("from torch.optim import AdamW as Adam\n")
    command("report runs")
    printed = capsys.readouterr().out
    assert "2 different versions of t.csv" in printed
    assert "mine.py is no longer the file" in printed


def test_a_second_run_keeps_the_files_of_the_first(command):
    command("train steps=2 out=run")
    first = contents("run")
    with pytest.raises(SystemExit):
        command("train steps=2 optimizer.lr=-1 out=run")
    assert contents("run") == first
    command("train steps=3 optimizer=sgd out=run")
    assert contents("run/earlier/1") | {"run.lock": b""} == first
    assert (Result.load(Path("run/result.json")).optimizer, len(list(Path("run").glob("events.*")))) == ("sgd", 1)


@pytest.mark.slow
def test_meta_trained_weights_are_never_lost(command):
    command(f"{TINY} steps=1 out=run")
    first = contents("run")
    with pytest.raises(SystemExit, match="holds a meta-training run"):
        command("train steps=1 out=run")
    Path("run/checkpoint.safetensors").unlink()
    command(f"{TINY} steps=1 init_theta_from_path=run/weights.safetensors out=run")
    for name in ("weights.safetensors", "best.safetensors", "config.yaml"):
        assert contents("run/earlier/1")[name] == first[name] != contents("run")[name]


@pytest.mark.slow
def test_meta_training_does_not_resume_on_other_data(command):
    line = f"fine-tune {CSV} num_steps=2 evaluation.last_steps=1 episodes.num_tasks=1 steps=1 out=run"
    write_table()
    command(line)
    write_table(0.4)
    with pytest.raises(SystemExit, match=r"t\.csv has changed"):
        command(line)


@pytest.mark.parametrize("line", ["train", TINY])
def test_a_folder_has_one_writer(command, line):
    with locked(Path("run")), pytest.raises(SystemExit, match="Another run is writing to"):
        command(f"{line} steps=1 out=run")
    assert list(contents("run")) == ["run.lock"]


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("writer", ["os.fsync", "tensorboard.summary.writer.record_writer.RecordWriter.write"])
def test_a_full_disk_ends_in_one_message(command, monkeypatch, writer, capsys):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writer, fail)
    with pytest.raises(SystemExit, match=r"No space left on device.*run it again"):
        command("train steps=2 progress=false out=run")
    assert (Path("run/result.json").exists(), capsys.readouterr().err) == (False, "")


def test_ctrl_c_ends_in_one_message(command, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("torchlopt.experiments.loop.Training.advance", interrupt)
    with pytest.raises(SystemExit, match="130"):
        command("train progress=false out=run")
    assert capsys.readouterr().err == "torchlopt train: stopped.\n"


def test_flags_may_stand_between_overrides(command):
    Path("a=b/optimizer").mkdir(parents=True)
    Path("a=b/optimizer/own.yaml").write_text("{_target_: torch.optim.SGD, lr: 0.5}")
    command("train optimizer=own steps=9 --config-dir a=b steps=2 --run out=run")
    config = Result.load(Path("run/result.json")).config
    assert (config["optimizer"]["lr"], config["steps"]) == (0.5, 2)


def test_a_command_leaves_the_process_as_it_found_it(command, monkeypatch):
    def settings():
        return os.environ.get("HYDRA_FULL_ERROR"), threading.excepthook, dict(vars(argparse.ArgumentParser))

    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")
    before = settings()
    command("train steps=1 out=run")
    with pytest.raises(SystemExit, match="no config key"):
        command("train stepz=1")
    assert settings() == before
