"""Optimizers and weights that the release saved in mid-run go on to the parameters that the release reached."""

import hashlib
from functools import partial
from pathlib import Path

import pytest

import torchlopt
from tests.helpers import assert_same
from tests.release import runs, stored
from torchlopt import learned

ONE_OF_EACH_CLASS = ["helm_v1_fused", "helm_v2_fused", "transform_adam", "kfac_criterion", "multi_steps_adamw"]
ALL_RUNS = runs.RUNS | runs.HELM_V2_RUNS


def archive_of(name):
    return "helm_v2" if name in runs.HELM_V2_RUNS else "optimizers"


def resumed(name, build=None):
    model, optimizer, _ = run = (build or ALL_RUNS[name])()
    saved = stored.load(archive_of(name), f"{name}.state.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return run


def unpickled(name):
    return stored.load(archive_of(name), f"{name}.pickled.pt", weights_only=False)


def assert_goes_on(name, run):
    start = runs.snapshot(run[0])
    runs.go_on(run)
    stored.assert_reaches(runs.snapshot(run[0]), stored.load(archive_of(name), f"{name}.reached.pt"), start)


@pytest.mark.parametrize("restore", [resumed, unpickled])
@pytest.mark.parametrize("name", ALL_RUNS)
def test_a_saved_optimizer_goes_on(name, restore):
    assert_goes_on(name, restore(name))


@pytest.mark.parametrize("name", [*ONE_OF_EACH_CLASS, "learned_velo", "multi_steps_helm", "multi_steps_kfac"])
def test_an_unpickled_optimizers_state_dict_resumes_a_new_one(name):
    old_model, old_optimizer, _ = unpickled(name)
    model, optimizer, _ = run = ALL_RUNS[name]()
    model.load_state_dict(old_model.state_dict())
    optimizer.load_state_dict(old_optimizer.state_dict())
    assert_goes_on(name, run)


def test_a_pickled_optimizer_remembers_its_skipped_step():
    assert unpickled("helm_v1_fused")[1].skipped_steps == 1


@pytest.mark.parametrize("restore", [resumed, unpickled])
def test_a_saved_window_is_still_open(restore):
    optimizer = restore("multi_steps_kfac")[1]
    assert (optimizer.mini_step, optimizer.gradient_step, optimizer.has_updated) == (2, 1, False)


@pytest.mark.parametrize("name", ONE_OF_EACH_CLASS)
def test_a_run_that_lost_its_state_is_noticed(name):
    run = ALL_RUNS[name]()
    run[0].load_state_dict(stored.load(archive_of(name), f"{name}.state.pt")["model"])
    with pytest.raises(AssertionError, match="not close"):
        assert_goes_on(name, run)


@pytest.mark.parametrize(("name", "rule"), runs.RULES.items(), ids=runs.RULES)
def test_a_weight_file_holds_its_rule_and_fits_its_state_dict(name, rule, tmp_path):
    (path := tmp_path / "weights").write_bytes(stored.read("weights", f"{name}.safetensors"))
    loaded_rule, theta = learned.load(path)
    assert loaded_rule == rule == stored.load("weights", f"{name}.rule.pt", weights_only=False)
    assert_same(dict(sorted(theta.items())), dict(sorted(runs.theta_of(rule).items())))
    from_file = partial(torchlopt.LearnedOptimizer, weights=path, num_steps=runs.NUM_STEPS)
    assert_goes_on(f"learned_{name}", resumed(f"learned_{name}", partial(runs.given, from_file)))


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("helm-v1", "26b3e6ed2768455becfac5f258f7e0c0d60b072a9d0da3fc75c11ebf12112617"),
        ("helm-v2", "bca8f52978359d632ea13869c1d00772cddfaf0b7af67152ad292c3dbb34d909"),
    ],
)
def test_a_shipped_file_is_the_released_one(name, digest):
    (path,) = Path(torchlopt.__file__).parent.rglob(f"{name}.safetensors")
    assert hashlib.sha256(path.read_bytes()).hexdigest() == digest


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("name", runs.HELM_V2_RUNS)
def test_helm_v2_takes_the_released_steps(name):
    runs.train(run := ALL_RUNS[name](), range(runs.STEPS_BEFORE))
    assert_goes_on(name, run)


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("archive", "build"), [("helm_v1", runs.helm_v1), ("helm_v2_pretrained", runs.pretrained_helm_v2)]
)
def test_a_whole_run_takes_the_released_steps(archive, build, fused):
    start, found = runs.whole_run(build(fused))
    stored.assert_reaches(found, stored.load(archive, "fused.pt" if fused else "plain.pt"), start)
