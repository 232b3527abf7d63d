"""The whole runs and the GPU benchmarks, at toy size."""

import json
import os
import signal
import subprocess
import sys
import unicodedata
from pathlib import Path

import psutil
import pytest
import torch
from omegaconf import OmegaConf

from tests.experiments.test_processes import wait_until
from tests.experiments.test_train import losses
from tests.experiments.test_whole_runs import shared
from tests.helpers import ROOT
from torchlopt.experiments import real
from torchlopt.experiments.results import Result
from torchlopt.experiments.sweep import presets

pytest.importorskip("transformers")
TEXT = "task=gpt2_text task.data.path=notes.txt task.width=16 task.layers=2 task.vocabulary=300 task.context=8"
IMAGES = "task=resnet50_images task.data.folder=pictures task.size=32"


@pytest.fixture
def own_files(command):
    from PIL import Image

    Path("notes.txt").write_text("".join(f"line {number % 7} of the café's notes\n" for number in range(300)))
    for kind, colour in {"red": (200, 0, 0), "blue": (0, 0, 200)}.items():
        Path("pictures", kind).mkdir(parents=True)
        for number in range(5):
            Image.new("RGB", (9, 6 + number), colour).save(f"pictures/{kind}/{number}.PNG")
        Path("pictures", kind, "._0.png").write_text("left by macOS")


def stepped(command, line):
    try:
        command(f"train {line} optimizer=adamw task.batch_size=8 steps=2 valid_batches=1 valid_points=1 out=run")
    except SystemExit as stop:
        if not any(cause in str(stop) for cause in ("cannot be loaded", "apt-get install")):
            raise
        pytest.skip(str(stop))
    return Result.load(Path("run/result.json"))


@pytest.mark.slow
@pytest.mark.parametrize("task", presets()["real"]["task"].split(","))
def test_each_whole_run_steps_and_gives_its_own_metric(command, task):
    config = OmegaConf.load(ROOT / f"conf/task/{task}.yaml")
    path = OmegaConf.select(config, "data.path")
    result = stepped(command, f"task={task}" + (f" task.data.path={shared(Path(path).name)}" if path else ""))
    assert (result.status, result.config["optimizer"]["lr"]) == ("finished", config.benchmark.adam_lr)
    assert list(result.validation) == ["valid_loss", *config.benchmark.metrics]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "data", "others"),
    [
        ("word_vectors", "python_docstrings", "vocabulary: 300"),
        ("knowledge_graph", "wordnet", ""),
        ("two_towers", "wordnet", "vocabulary: 300"),
        ("encoder_decoder", "wordnet", "model: google-t5/t5-small"),
        ("language_model", "python_docstrings", "architecture: mixtral, width: 16, vocabulary: 300"),
    ],
)
def test_a_task_that_only_stored_configs_name_steps(command, target, data, others):
    Path("mine/task").mkdir(parents=True)
    text = (
        f"{{_target_: {real.__name__}.{target}, data: {{_target_: {real.__name__}.{data}}}, batch_size: 4, {others}}}"
    )
    Path("mine/task/stored.yaml").write_text(text)
    assert stepped(command, "task=stored --config-dir mine").status == "finished"


def test_a_third_of_the_whole_runs_are_held_out_with_data_and_models_of_their_own():
    def sources(config):
        loader = config.get("data", config)
        while "data" in loader:
            loader = loader.data
        return {loader._target_, config.get("model") or config.get("architecture") or config._target_}

    configs = {path.stem: OmegaConf.load(path) for path in (ROOT / "conf/task").glob("*.yaml")}
    held_out, others = (presets()[f"real_{role}"]["task"].split(",") for role in ("held_out", "validation"))
    assert 2 * len(held_out) == len(others)
    own = set().union(*(sources(configs[name]) for name in held_out))
    assert not any(own & sources(configs[name]) for name in others)
    assert not any(
        name in presets()[preset]["optimizer"] for name in ("helm", "kfac") for preset in ("real", "real_held_out")
    )


def test_wordnet_has_its_published_counts():
    try:
        corpus = real.wordnet()
    except FileNotFoundError as error:
        pytest.skip(str(error))
    assert (len(corpus.texts), len(set(corpus.labels))) == (117_659, 45)
    assert (corpus.titles.index("physical entity"), 0, corpus.titles.index("entity")) in corpus.links
    pairs = {(a, kind, b) for a, kind, b in corpus.links if kind >= 8}
    assert not any((b, kind, a) in pairs for a, kind, b in pairs)


@pytest.mark.parametrize(("encoding", "form"), [("utf-8-sig", "NFD"), ("cp1252", "NFC"), ("utf-16", "NFC")])
def test_a_text_is_the_same_however_it_was_saved(own_files, encoding, form):
    text = Path("notes.txt").read_text()
    Path("other.txt").write_text(unicodedata.normalize(form, text), encoding, newline="\r\n")
    assert "".join(real.text_file("other.txt", None if "utf-8" in encoding else encoding).texts) == text


def test_an_empty_text_is_named(own_files):
    Path("empty.txt").write_text("\n")
    with pytest.raises(ValueError, match=r"empty\.txt.*empty"):
        real.text_file("empty.txt")


def test_pictures_get_their_folders_label_and_a_damaged_one_is_named(own_files):
    data = real.image_folder("pictures", 4)
    images, labels = map(torch.cat, zip(data.train, data.valid, strict=True))
    assert images.shape == (10, 3, 4, 4)
    assert torch.equal(images[:, 0, 0, 0], 200 * labels)
    Path("pictures/red/bad.jpg").write_text("no picture")
    with pytest.raises(ValueError, match=r"Cannot read the picture .*bad\.jpg"):
        real.image_folder("pictures", 4)


@pytest.mark.slow
def test_compiling_keeps_the_losses(command, own_files):
    line = f"train {TEXT} task.layers=1 autocast=null steps=3 valid_points=1 valid_batches=1"
    command(f"{line} compile=true out=compiled")
    command(f"{line} out=run")
    assert losses("compiled") == pytest.approx(losses(), rel=1e-4)


def torchrun(line):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [
        sys.executable,
        *launcher,
        "-m",
        "torchlopt.experiments",
        "train",
        "device=cpu",
        "progress=false",
        *line.split(),
    ]
    return subprocess.Popen(command, start_new_session=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parallel", "optimizer"), [("ddp", "kfac"), ("fsdp2", "helm"), ("fsdp2", "muon optimizer.lr=0.02")]
)
def test_a_killed_run_on_two_ranks_resumes_to_the_same_losses(own_files, parallel, optimizer):
    line = f"{TEXT} task.batch_size=2 accumulate=2 steps=24 checkpoint_every=4 valid_batches=1 valid_points=4"
    line += f" parallel={parallel} optimizer={optimizer}"
    wait_until(process := torchrun(f"{line} out=run"), Path("run/checkpoints/latest.json").exists)
    for each in [*psutil.Process(process.pid).children(recursive=True), process]:
        os.kill(each.pid, signal.SIGKILL)
    process.wait()
    assert json.loads(Path("run/checkpoints/latest.json").read_text())["step"] < 24
    assert [torchrun(f"{line} out={out}").wait(200) for out in ("run", "whole")] == [0, 0]
    assert losses() == losses("whole")
    assert sum(losses()[-4:]) < 0.95 * sum(losses()[:4])


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp2"])
def test_two_ranks_equal_one_process_with_twice_the_batch(command, own_files, parallel):
    line = f"{TEXT} autocast=null optimizer=adamw optimizer.lr=0.01 steps=8 valid_batches=999 valid_points=2"
    assert torchrun(f"{line} task.batch_size=2 parallel={parallel} rank_by=accuracy out=two").wait(200) == 0
    command(f"train {line} task.batch_size=4 out=run")
    assert losses("two") == pytest.approx(losses(), rel=1e-4)
    two, one = (Result.load(Path(folder, "result.json")) for folder in ("two", "run"))
    assert two.valid_loss == pytest.approx(one.valid_loss, rel=1e-4)


@pytest.mark.slow
def test_resnet_50_trains_on_a_folder_of_pictures_on_two_ranks(own_files):
    # Pictures of one colour leave batch norm no variance, and give gradients of 1e9.
    line = f"{IMAGES} task.batch_size=4 optimizer=sgd optimizer.lr=1e-15 steps=2 valid_points=1 valid_batches=1"
    assert torchrun(f"{line} autocast=null parallel=fsdp2 rank_by=accuracy out=run").wait(200) == 0
    assert Result.load(Path("run/result.json")).validation.keys() == {"valid_loss", "accuracy"}
