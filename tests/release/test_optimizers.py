"""Optimizers that the release saved in mid-run go on to the parameters that the release reached."""

import pytest

from tests.release import runs, stored


def resumed(name):
    model, optimizer, _ = run = runs.RUNS[name]()
    saved = stored.load("optimizers", f"{name}.state.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return run


def unpickled(name):
    return stored.load("optimizers", f"{name}.pickled.pt", weights_only=False)


def assert_goes_on(name, run):
    start = runs.snapshot(run[0])
    runs.train(run, range(runs.STEPS_BEFORE, runs.STEPS_BEFORE + runs.STEPS_AFTER))
    stored.assert_reaches(runs.snapshot(run[0]), stored.load("optimizers", f"{name}.reached.pt"), start)


@pytest.mark.parametrize("restore", [resumed, unpickled])
@pytest.mark.parametrize("name", runs.RUNS)
def test_a_saved_optimizer_goes_on(name, restore):
    assert_goes_on(name, restore(name))


@pytest.mark.parametrize("name", runs.RUNS)
def test_an_unpickled_optimizers_state_dict_resumes_a_new_one(name):
    old_model, old_optimizer, _ = unpickled(name)
    model, optimizer, _ = run = runs.RUNS[name]()
    model.load_state_dict(old_model.state_dict())
    optimizer.load_state_dict(old_optimizer.state_dict())
    assert_goes_on(name, run)


def test_a_pickled_optimizer_remembers_its_skipped_step():
    assert unpickled("helm_v1_fused")[1].skipped_steps == 1


@pytest.mark.parametrize("restore", [resumed, unpickled])
def test_a_saved_window_is_still_open(restore):
    optimizer = restore("multi_steps_kfac")[1]
    assert (optimizer.mini_step, optimizer.gradient_step, optimizer.has_updated) == (2, 1, False)


@pytest.mark.parametrize("name", ["helm_v1_fused", "transform_adam", "kfac_criterion", "multi_steps_adamw"])
def test_a_run_that_lost_its_state_is_noticed(name):
    run = runs.RUNS[name]()
    run[0].load_state_dict(stored.load("optimizers", f"{name}.state.pt")["model"])
    with pytest.raises(AssertionError, match="not close"):
        assert_goes_on(name, run)
