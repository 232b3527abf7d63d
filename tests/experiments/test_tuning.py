"""The search over an optimizer's settings, on made-up losses whose minimum is known."""

import dataclasses
import math

import pytest

from tests.experiments import test_report
from tests.experiments.test_ranking import run
from torchlopt.experiments import jobs, train
from torchlopt.experiments.criteria import Criterion
from torchlopt.experiments.errors import RunError

report = test_report.report
ALL = ["lr", "weight_decay", "schedule"]


@pytest.fixture
def search(tmp_path, monkeypatch):
    """Gives the settings of the runs after the first grid. `losses(**settings)` are those at half time and the end."""

    def go(losses, most=8, grid=(0.5, 1, 2), stop_after=None, **settings):
        made = []

        def run_once(result, sweep):
            own = {key: value for key, value in result.config["optimizer"].items() if key != "tune"}
            early, final = losses(**own)
            curve = {"valid_loss": [[1, 1, early], [2, 2, final]]}
            done = dataclasses.replace(result, valid_loss=final, validation=curve)
            if not (folder := jobs.folder_of(result, tmp_path)).exists():
                if len(made) == stop_after:
                    raise RunError
                made.append(tuple(own.values()))
                done.save(folder)
            return done

        monkeypatch.setattr(jobs, "run_once", run_once)
        for lr in grid:
            run_once(start := run("adamw", lr, 0, (), **settings), tmp_path)
        made.clear()
        train._extend(start, tmp_path, Criterion("valid_loss"), most)
        return made

    return go


def distance(value, wanted):
    return abs(math.log(value / wanted))


@pytest.mark.parametrize(
    ("best", "most", "added"),
    [
        ((1, 1), 4, [(1, 3), (1, 0.3)]),
        ((9, 9), 4, [(9, 1), (27, 1), (9, 3), (9, 10), (9, 30), (3, 10), (27, 10)]),
        ((0.001, 0.001), 1, [(0.09, 1), (0.09, 3), (0.027, 1)]),
    ],
)
def test_a_grid_grows_until_the_best_lies_inside_it_and_a_resume_adds_nothing(search, best, most, added):
    def losses(lr, embedding_lr_factor):
        return 99, distance(lr, best[0]) + distance(embedding_lr_factor, best[1])

    assert [search(losses, most, (0.3, 1, 3), embedding_lr_factor=1) for _ in range(2)] == [added, []]


def test_a_grid_grows_on_when_a_trial_for_the_best_point_wins_at_the_end_too(search):
    losses = {3: (4, 4), 1: (3, 3), 0.3: (2, 5), 0.09: (2.5, 2.5), 0.027: (6, 6)}
    assert search(lambda lr: losses[lr], grid=(0.3, 1, 3)) == [(0.09,), (0.027,)]


def bowl(lr, weight_decay, schedule):
    """Flat for a small decay. A constant rate is best, at a quarter of the linear one's height."""
    is_linear = schedule == "linear"
    return 99, 9 + distance(lr, 4 if is_linear else 1) + is_linear + {1: -1, 3: -2, 10: 1}.get(weight_decay, 0)


@pytest.mark.parametrize("stop_after", [None, 4, 8])
def test_the_search_crosses_a_flat_decay_and_retunes_the_rate_also_after_a_stop(search, tmp_path, stop_after):
    options = {"weight_decay": 0.01, "schedule": "linear", "tune": ALL}
    if stop_after:
        with pytest.raises(RunError):
            search(bowl, stop_after=stop_after, **options)
    decays = [(2, decay, "linear") for decay in (0.1, 0.3, 1, 3, 10)]
    rates = [(4, 3, "linear"), (1, 3, "linear"), (8, 3, "linear")]
    made = search(bowl, **options)
    assert made[-3:] == [
        (2, 3, "constant_with_warmup"),
        (1, 3, "constant_with_warmup"),
        (0.5, 3, "constant_with_warmup"),
    ]
    assert stop_after or set(made) >= {*decays, *rates}
    assert len(list(tmp_path.rglob("result.json"))) == 16


def test_an_optimizer_that_finds_its_own_rate_keeps_it(search):
    options = {"weight_decay": 0.01, "schedule": "linear", "tune": ALL[1:]}
    made = search(lambda lr, weight_decay, schedule: (9, 1 + weight_decay), grid=[1], **options)
    assert made == [(1, 0.1, "linear"), (1, 0, "linear"), (1, 0, "constant_with_warmup")]


def test_a_stored_schedule_that_is_no_name_of_ours_goes_into_no_config(search, tmp_path):
    stored = run("adamw", 7, 0, (), weight_decay=0.01, schedule="${oc.env:HOME}", tune=ALL)
    stored.save(jobs.folder_of(stored, tmp_path))
    with pytest.raises(RunError, match=r"The schedule in .* is not valid"):
        search(bowl, weight_decay=0.01, schedule="linear", tune=ALL)


def test_tuned_settings_share_a_row_and_the_best_are_shown(report):
    runs = [
        run("adamw", 1, 0, (0.1, 0.5 + decay), weight_decay=decay, schedule="linear", tune=ALL) for decay in (0, 0.3)
    ]
    (row,) = report(runs)
    assert [row[name] for name in ("optimizer", "trials", "weight decay", "schedule")] == [
        "adamw",
        "2",
        "0.3",
        "linear",
    ]


@pytest.mark.parametrize(
    ("change", "tuned"), [("", ALL), ("optimizer.lr=0.1 optimizer.weight_decay=0.5", ["lr", "schedule"])]
)
def test_a_decay_on_the_command_line_is_not_tuned(command, monkeypatch, change, tuned):
    planned = []
    monkeypatch.setattr(jobs, "run_once", lambda result, _: planned.append(result.config["optimizer"]["tune"]))
    command(f"train -m optimizer=adamw {change} out=out")
    assert planned == [tuned]
