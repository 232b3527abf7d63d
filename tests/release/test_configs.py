"""Saved configs are compared as they would be written today, and a change that steers the run is still refused."""

import pytest

from tests.release import commands, stored
from torchlopt.experiments.inputs import check_same_config

EPISODES = {
    "compile": False,
    "autocast": None,
    "step_factor": None,
    "step_factor_range": [0.1, 10],
    "length_known_at": 0,
    "tell_epochs": False,
}
FACTOR = {"step_factor": "global", "step_factor_range": [0.5, 2]}
MUON = {"_target_": "torchlopt.experiments.muon.Muon"}
LATER = {"betas": [0.9, 0.999], "decay_vectors": True, "tune": ["lr", "schedule"]}
LEARNED = {"_target_": "torchlopt.LearnedOptimizer"}


@pytest.mark.parametrize(
    ("key", "saved", "same", "other", "change"),
    [
        ("episodes", {}, EPISODES | {"step_factor_range": [1, 2]}, EPISODES | FACTOR, "step_factor was None"),
        ("episodes", FACTOR, EPISODES | FACTOR, EPISODES | {"step_factor": "global"}, "step_factor_range was"),
        ("optimizer", MUON, MUON | LATER, MUON | LATER | {"decay_vectors": False}, "decay_vectors was absent"),
        ("run", {}, {"clip": None}, {"clip": 1.0}, "clip was absent"),
        ("task", {"encoding": None}, {"encoding": "cp1252"}, {"encoding": None, "path": "b"}, "path was absent"),
        ("task", {"encoding": "cp1250"}, {"encoding": "cp1250"}, {"encoding": "cp1252"}, "encoding was cp1250"),
        (
            "optimizer",
            LEARNED | {"weights": "helm-v1"},
            LEARNED | {"weights": None},
            LEARNED | {"weights": "a"},
            "weights",
        ),
    ],
)
def test_only_a_harmless_difference_passes(key, saved, same, other, change):
    check_same_config({key: saved}, {key: same})
    with pytest.raises(ValueError, match=f"another config: {key}.{change}"):
        check_same_config({key: saved}, {key: other})


@pytest.mark.slow
def test_the_first_releases_config_of_meta_training_resumes_its_run(tmp_path):
    stored.extract("commands", tmp_path)
    line = f"meta-train --config-path {tmp_path / 'meta'} --config-name config steps=3 hydra.run.dir=meta"
    assert "Finished at step 3" in commands.run(tmp_path, line)
