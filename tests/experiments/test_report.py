"""Reports on made-up runs, whose answers are known."""

import base64
import csv
import math
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from torchlopt.experiments.report.comparison import SECONDS, Comparison
from torchlopt.experiments.report.doubts import warnings_of
from torchlopt.experiments.results import Result


def run(optimizer, lr, seed, fall, seconds=1.0, task="t", steps=10, status="finished"):
    """Its loss goes down from 20 by `fall` a step, and each step takes `seconds`."""
    config = {"task": {}, "optimizer": {"lr": lr}, "seed": seed, "steps": steps, "valid_batches": 1, "target": 15}
    curve = [[step, step * seconds, 20 - fall * step] for step in range(1, steps + 1)]
    loss = curve[-1][2] if status == "finished" else math.inf
    return Result(task, optimizer, config, status, curve=curve, train_loss=loss, valid_loss=loss + 1)


def tuned(name, fall, seconds=1.0):
    trials = [run(name, 0.1, 0, fall / 2), run(name, 10, 0, fall, status="diverged")]
    return [*trials, *(run(name, 1, seed, fall, seconds) for seed in range(3))]


@pytest.fixture
def report(command):
    def make(results, options=""):
        for number, result in enumerate(results):
            result.save(Path("runs", str(number)))
        command(f"report runs {options}")
        with Path("runs/report.csv").open() as file:
            return list(csv.DictReader(file))

    return make


def test_the_table_holds_the_best_trial_and_its_speed_up(report, capsys):
    _, quick, slow = report([*tuned("adam", 1), *tuned("quick", 1.6, 0.5), *tuned("slow", 0.25)])
    expected = {"lr": 1, "trials": 3, "seeds": 3, "training loss": 4, "validation loss": 5, "seconds": 5, "diverged": 1}
    expected |= {"seconds to target": 5 / 1.6 / 2, "speed-up in steps": 1.6, "speed-up in seconds": 3.2}
    assert {name: float(quick[name]) for name in expected} == pytest.approx(expected)
    assert (slow["seconds to target"], float(slow["speed-up in seconds"])) == ("", 0)
    assert "Warning" not in capsys.readouterr().out


@pytest.mark.parametrize("seeds", [1, 2, 3, 4])
def test_the_baseline_is_as_fast_as_itself_with_any_number_of_seeds(seeds):
    (contest,) = Comparison([run("adam", 1, seed, 1 + seed / 10) for seed in range(seeds)], None).contests
    assert contest.speed_up(contest.baseline) == 1


def test_a_profile_compares_with_the_fastest():
    (contest,) = Comparison([*tuned("a", 1), *tuned("b", 1, 3), *tuned("c", 0.1)], None).contests
    assert [contest.slowdown(entry, SECONDS) for entry in contest.entries.values()] == [1, 3, math.inf]


def test_only_seeds_that_all_trials_share_choose_the_best():
    runs = [run("adam", 1, 0, 1), run("adam", 2, 0, 0.9), run("adam", 2, 1, 1.9), run("adam", 2, 2, 1.9)]
    assert Comparison(runs, None).contests[0].baseline.lr == 1


def test_what_makes_a_comparison_unfair_is_said():
    comparison = Comparison([run("adam", 1, 0, 1), run("adam", 2, 0, 1.5), run("sgd", 1, 0, 1)], None)
    assert re.search("lr of adam, 2, is the highest.*unequal numbers of trials", " ".join(warnings_of(comparison)))
    assert len(Comparison([run("adam", 1, 0, 1), run("sgd", 1, 0, 1, steps=5)], None).contests) == 2


def test_names_stay_text(report, capsys):
    names = ["<script>alert(1)</script>", "=1+1", "$\\frac$\x1b[2J"]
    rows = report([run(name, 1, 0, 1, task=name) for name in names], "--baseline '=1+1'")
    assert [row["optimizer"] for row in rows] == ["$\\frac$ [2J", names[0], "'=1+1"]
    page = Path("runs/report.html").read_text()
    assert "<script" not in page
    assert "<td>&lt;script&gt;alert(1)&lt;/script&gt;</td>" in page
    sources = re.findall('(?:src|href)="([^"]*)"', page)
    pictures = [ElementTree.fromstring(base64.b64decode(s.removeprefix("data:image/svg+xml;base64,"))) for s in sources]
    assert len(pictures) == 5
    assert all(names[0] in picture.itertext() for picture in pictures)
    assert "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:50], "damaged"),
        (lambda text: text.replace('"finished"', "3"), "damaged"),
        (lambda text: text.replace('"target": 15', '"target": "low"'), "damaged"),
        (lambda text: text.replace('"format": "', '"format": "other '), "no run's result"),
        (lambda text: text.replace('"format_version": 2', '"format_version": 3'), "version 3.*Upgrade"),
    ],
)
def test_a_bad_result_is_named_and_nothing_is_written(command, change, message):
    run("adam", 1, 0, 1).save(Path("runs"))
    (path := Path("runs/result.json")).write_text(change(path.read_text()))
    with pytest.raises(SystemExit, match=f"result.json.*{message}"):
        command("report runs")
    assert list(Path("runs").iterdir()) == [path]


def test_runs_that_all_failed_still_give_a_report(report):
    (row,) = report([run("adam", 1, 0, 1, status="diverged"), run("adam", 2, 0, 1, status="crashed")])
    assert (row["training loss"], row["diverged"], row["crashed"]) == ("", "1", "1")
