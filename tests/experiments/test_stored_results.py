"""The results that docs/results.md shows are complete, tuned, and those of today's tasks."""

import pytest
import yaml

from tests.helpers import ROOT
from torchlopt.experiments import sweep
from torchlopt.experiments.report import doubts
from torchlopt.experiments.report.comparison import Comparison
from torchlopt.experiments.results import load_exported

BASELINES = {"adamw", "muon", "schedule_free", "prodigy"}


@pytest.fixture(scope="module")
def runs():
    return list(load_exported(ROOT / "benchmarks/results/real.jsonl.gz"))


def test_they_ran_todays_tasks_and_only_baselines_ran_the_held_out_ones(runs):
    names = sweep.presets()["real"]["task"].split(",")
    tasks = {name: yaml.safe_load((ROOT / f"conf/task/{name}.yaml").read_text()) for name in names}
    assert {run.task for run in runs} == tasks.keys()
    assert [run.task for run in runs if run.config["task"] != tasks[run.task]] == []
    assert {run.optimizer for run in runs if tasks[run.task]["benchmark"]["role"] == "held_out"} == BASELINES


def test_each_best_setting_lies_inside_its_grid_and_has_three_seeds(runs):
    for contest in Comparison(runs, "adamw", "valid_loss").contests:
        assert contest.entries.keys() >= BASELINES
        for name, entry in contest.entries.items():
            assert (contest.name, list(doubts._edges(name, entry))) == (contest.name, [])
            assert (contest.name, name, len(entry.runs), entry.count("crashed")) == (contest.name, name, 3, 0)
