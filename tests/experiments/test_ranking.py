"""Ranking by validation, on made-up runs whose answers are known."""

import gzip
from pathlib import Path

import pytest

from tests.experiments import test_report
from torchlopt.experiments.report.comparison import STEPS, Comparison
from torchlopt.experiments.report.doubts import warnings_of
from torchlopt.experiments.report.verdict import verdict
from torchlopt.experiments.results import load_exported

report = test_report.report


def run(optimizer, lr, seed, accuracies, task="t", **settings):
    """Its accuracy at steps 5 and 10. Each step takes a second."""
    result = test_report.run(optimizer, lr, seed, 1, task=task)
    result.config |= {"optimizer": {"lr": lr, **settings}, "rank_by": "accuracy"}
    result.validation = {"accuracy": [[step, step, value] for step, value in zip((5, 10), accuracies, strict=False)]}
    return result


def seeds(optimizer, *finals, task="t"):
    return [run(optimizer, 1, seed, (0.1, final), task) for seed, final in enumerate(finals)]


def test_the_end_and_the_best_point_each_get_their_own_rate(report):
    (row,) = report([run("adam", 1, 0, (0.5, 0.7)), run("adam", 2, 0, (0.9, 0.6)), run("adam", 0.5, 0, (0.2, 0.3))])
    columns = "lr", "accuracy", "best accuracy, tuned for it", "tuning seconds"
    assert [float(row[name]) for name in columns] == [1, 0.7, 0.9, 20]


def test_the_report_can_rank_by_something_else(report):
    runs = [run("adam", 1, 0, (0.5, 0.7)), run("adam", 2, 0, (0.9, 0.6))]
    assert float(report(runs, "--rank-by best_accuracy")[0]["lr"]) == 2


@pytest.mark.parametrize(
    ("theirs", "sentences"),
    [
        ((0.7, 0.75, 0.79), ["Winner by accuracy: a, with 0.85. Next: b, with 0.75.", "The seeds bear this out"]),
        (
            (0.7, 0.75, 0.81),
            ["Winner by accuracy: a,", "The seeds do not bear out a winner: those of a overlap those of b."],
        ),
        ((0.7, 0.75), ["Winner by accuracy: a,", "The seeds cannot bear this out"]),
        ((0.8, 0.85, 0.9), ["Tied by accuracy: a and b, with 0.85.", "The seeds do not bear out a winner"]),
    ],
)
def test_the_first_lines_name_the_winner_and_weigh_the_seeds(report, capsys, theirs, sentences):
    report([*seeds("a", 0.8, 0.85, 0.9), *seeds("b", *theirs)])
    assert all(map(str.startswith, capsys.readouterr().out.splitlines(), sentences))
    page = Path("runs/report.html").read_text()
    assert page.index(sentences[0]) < page.index(sentences[1]) < page.index("<table>")


def test_over_several_tasks_the_wins_are_counted():
    finals = {"t": (0.9, 0.9, 0.9), "u": (0.9, 0.9, 0.4), "v": (0.1, 0.1, 0.1)}
    runs = [
        each
        for task in finals
        for each in (*seeds("a", *finals[task], task=task), *seeds("b", 0.5, 0.5, 0.5, task=task))
    ]
    first, second = verdict(Comparison(runs, None))
    assert first == "Winner by accuracy: a, best on 2 of 3 tasks. Next: b, on 1."
    assert second.startswith("The seeds bear out 1 of the wins of a")


def test_each_swept_setting_has_its_own_row_and_the_rates_do_not(report):
    runs = [run("kfac", lr, 0, (0.1, lr / 9), damping=damping, momentum=0.9) for lr in (1, 2) for damping in (0.1, 1)]
    runs += [run("muon", 1, 0, (0.1, factor / 9), embedding_lr_factor=factor) for factor in (1, 3)]
    wider = run("muon", 1, 0, (0.1, 0.2))
    wider.config["task"] = {"model": {"width": 8}}
    assert [(row["task"], row["optimizer"], row["trials"]) for row in report([*runs, wider])] == [
        ("t", "kfac (damping=0.1)", "2"),
        ("t", "kfac (damping=1)", "2"),
        ("t", "muon", "2"),
        ("t (model.width=8)", "muon", "1"),
    ]


def test_speed_ups_follow_the_ranked_curve_and_a_blank_one_is_explained():
    runs = [run("adamw", 1, 0, (0.2, 0.6)), run("quick", 1, 0, (0.4, 0.9)), run("quick", 1, 0, (0.4, 0.9), task="u")]
    comparison = Comparison(runs, None)
    contest = comparison.contests[0]
    assert contest.speed_up(contest.entries["quick"], STEPS) == pytest.approx(10 / 7)
    (warning,) = warnings_of(comparison)
    assert warning.startswith("Speed-ups over adamw are blank on u, since the baseline has no run on that task")


def test_a_run_without_the_final_value_ranks_last():
    (contest,) = Comparison([run("a", 1, 0, (0.99,)), run("a", 2, 0, (0.1, 0.2))], None).contests
    assert contest.entries["a"].lr == 2


def test_stored_results_give_the_same_report(report, command):
    rows = report([*seeds("a", 0.8, 0.9), *seeds("b", 0.7, 0.8)], "--export all.jsonl.gz")
    command("report all.jsonl.gz --out again")
    assert (len(rows), Path("again/report.csv").read_text()) == (2, Path("runs/report.csv").read_text())
    for content in (b"plain", Path("all.jsonl.gz").read_bytes()[:-20], gzip.compress(b"[]")):
        Path("bad.jsonl.gz").write_bytes(content)
        with pytest.raises(ValueError, match=r"bad\.jsonl\.gz.*damaged"):
            list(load_exported(Path("bad.jsonl.gz")))
