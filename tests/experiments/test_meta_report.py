"""`meta-train`'s progress, its averaged weights and its options, and `report` on its folder."""

import csv
import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import assert_same, seeded
from tests.release import stored
from torchlopt import learned, tasks
from torchlopt.experiments import episode

TINY = "meta-train rule=learnable_sgd lr=0.1 episodes.max_length=4 episodes.num_tasks=2 episodes.replay=false "
TINY += "estimator.trunc_length=2 outer_optimizer=adam log_every=1 evaluation.num_tasks=1 ~tasks.held_out.mlp"
HELD_OUT = TINY.removesuffix("~tasks.held_out.mlp")


def log_lr(path):
    return float(learned.load(path)[1]["log_lr"])


def rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_the_average_is_a_running_mean_and_resumes_to_the_same_bits(command):
    weights = []
    for steps in range(1, 5):
        command(f"{TINY} average_over=3 steps={steps} out=parts")
        weights.append(log_lr("parts/weights.safetensors"))
    expected = 2 / 3 * sum(weights[:3]) / 3 + weights[3] / 3
    assert log_lr("parts/averaged.safetensors") == pytest.approx(expected, rel=1e-6)
    assert abs(expected - weights[3]) > 0.01
    command(f"{TINY} average_over=3 steps=4 out=whole")
    assert_same(load_file("parts/checkpoint.safetensors"), load_file("whole/checkpoint.safetensors"))


def test_the_report_has_each_tasks_meta_loss_and_both_episodes(command, scalars, capsys):
    command(f"{HELD_OUT} steps=3 average_over=2 evaluation.every=3 'out=\"<script>\"'")
    assert re.search(r"3/3 \[\d\d:\d\d left, [\d,]+ inner steps/s", capsys.readouterr().err)
    command("report <script> --png")
    logged, found = scalars("<script>"), {row["kind"]: row for row in rows("<script>/report.csv")}
    tags = {"training": "digits_mlp_32/mean_loss", "held out": "held_out/mlp"}
    for kind, tag in (tags | {"held out, averaged weights": "held_out_averaged/mlp"}).items():
        assert [float(found[kind][f"{which} loss"]) for which in ("first", "last")] == [logged[tag][0], logged[tag][-1]]
    html = Path("<script>/report.html").read_text()
    assert (len(found), html.count("<img"), "<script>" in html) == (3, 2, False)
    assert [episode.load_episode(Path("<script>", name))["outer_step"] for name in (episode.FIRST, episode.LATEST)] == [
        0,
        3,
    ]


def test_an_episodes_record_has_the_steps_of_gradient_descent(tmp_path):
    class Bowl(tasks.Task):
        def init(self, key):
            return {"w": torch.ones(3)}

        def loss(self, params, key, data):
            return params["w"].square().sum() / 2

    rule = learned.LearnableSGD(0.5)
    episode.record_episode(tmp_path / "e", rule, rule.init(seeded()), tasks.single_task_to_family(Bowl()), 3, 7)
    record = episode.load_episode(tmp_path / "e")
    curves = [record["steps"], record["loss"], record["step_size"]["w"], record["cosine"]["w"]]
    expected = [[1, 2, 3], [1.5, 1.5 / 4, 1.5 / 16], [0.5, 0.25, 0.125], [1, 1, 1]]
    assert [curve.tolist() for curve in curves] == list(map(pytest.approx, expected))


def test_the_releases_folder_is_reported_and_a_damaged_record_is_named(command, tmp_path, capsys):
    stored.extract("commands", tmp_path)
    command("report meta runs --out both")
    assert "meta has no record of an episode" in capsys.readouterr().out
    assert {path.name for path in Path("both").glob("*.html")} == {"report.html", "meta-training.html"}
    for content, message in [
        ("[1]", "damaged"),
        (json.dumps({"format": "torchlopt-episode", "format_version": 2}), "format version 2"),
    ]:
        Path("meta", episode.LATEST).write_text(content)
        with pytest.raises(SystemExit, match=rf"episode\.json.*{message}"):
            command("report meta")


def test_hidden_factors_and_autocast_reach_the_step_and_belong_to_the_run(command):
    options = "episodes.step_factor=tensor episodes.autocast=bfloat16 out=run"
    command(f"{TINY} steps=1 {options} episodes.step_factor_range=[2,3]")
    factors = load_file("run/checkpoint.safetensors")["gradient_estimator_states/0/partners/step_factors"]
    assert (factors.shape, bool(((factors >= 2) & (factors <= 3)).all())) == ((2, 2, 4), True)
    with pytest.raises(SystemExit, match=r"step_factor_range was \[2, 3\]"):
        command(f"{TINY} steps=2 {options}")
    with pytest.raises(SystemExit, match="autocast must be null or bfloat16"):
        command(f"{TINY} episodes.autocast=float16")


def test_a_task_can_have_episodes_of_its_own(command):
    twins = f"{TINY} steps=1 +tasks.train.twin='${{tasks.train.mlp}}'"
    command(f"{twins} +tasks.episodes.twin.num_tasks=3 +tasks.episodes.twin.max_length=7 out=run")
    saved = load_file("run/checkpoint.safetensors")
    lengths = [saved[f"gradient_estimator_states/{place}/partners/length"][0].tolist() for place in range(2)]
    assert lengths == [[4] * 2, [7] * 3]
    with pytest.raises(SystemExit, match=r"names 'twine', which is not under tasks\.train"):
        command(f"{twins} +tasks.episodes.twine.num_tasks=3")
    with pytest.raises(SystemExit, match="twin has the key 'length'"):
        command(f"{twins} +tasks.episodes.twin.length=3")


def test_tasks_with_one_name_are_logged_apart(command, scalars):
    twin = "+tasks.train.twin='${tasks.train.mlp}'"
    command(f"{TINY} steps=1 {twin} out=run")
    assert {"mlp/mean_loss", "twin/mean_loss"} <= scalars("run").keys()
