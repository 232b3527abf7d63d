"""Optimizers and weights that the release saved in mid-run go on to the parameters that it reached.

Where a rule has been mended since, they go on in nearly the same direction.
"""

import hashlib
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import torchlopt
from tests.helpers import assert_same, seeded
from tests.release import runs, stored
from torchlopt import kfac, learned
from torchlopt.learned.helm.network import network
from torchlopt.learned.helm.records import Signals

ONE_OF_EACH_CLASS = ["helm_v1_fused", "helm_v2_fused", "transform_adam", "kfac_criterion", "multi_steps_adamw"]
ONE_OF_EACH_CLASS += ["normalized", "helm_tied", "learned_default"]
ALL_RUNS = runs.RUNS | runs.HELM_V2_RUNS | runs.SECOND_RUNS
UNCHANGED = {*runs.RUNS, "learned_default"}
NORMALIZED = {name for name in ALL_RUNS if "normalized" in name}


def archive_of(name):
    return "helm_v2" if name in runs.HELM_V2_RUNS else "second_formats" if name in runs.SECOND_RUNS else "optimizers"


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
    # K-FAC's vectors were preconditioned by its curvature, and now step as Helm's do.
    heads_for = partial(stored.assert_heads_for, least_cosine=0.6 if "normalized" in name else 0.97)
    compare = stored.assert_reaches if name in UNCHANGED else heads_for
    compare(runs.snapshot(run[0]), stored.load(archive_of(name), f"{name}.reached.pt"), start)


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


@pytest.mark.parametrize("name", sorted({*ONE_OF_EACH_CLASS} - NORMALIZED))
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


def test_weights_from_before_the_network_saw_the_epochs_choose_as_they_did():
    (path,) = Path(torchlopt.__file__).parent.rglob("helm-v2.safetensors")
    old, inputs = load_file(path), list(torch.randn(29, 5, generator=seeded()))
    *found, later = network(learned.load(path)[1], inputs)
    torch.testing.assert_close(found, network(old, inputs[:24]))
    assert not later.any()
    # A program may have kept the tensors themselves.
    optimizers = (torchlopt.Helm([torch.zeros(2)], weights=each) for each in (path, (learned.Helm2(), old)))
    assert {each.param_groups[0]["rule"] for each in optimizers} == {
        stored.load("second_formats", "helm_tied.state.pt")["optimizer"]["param_groups"][0]["rule"]
    }


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("fused", [True, False])
def test_a_whole_run_of_helm_v1_takes_the_released_steps(fused):
    start, found = runs.whole_run(runs.helm_v1(fused))
    stored.assert_reaches(found, stored.load("helm_v1", "fused.pt" if fused else "plain.pt"), start)


@pytest.mark.parametrize("restore", [resumed, unpickled])
@pytest.mark.parametrize("name", sorted(ALL_RUNS.keys() - UNCHANGED - NORMALIZED))
def test_a_migrated_state_keeps_all_that_it_has_learned(name, restore):
    found, saved = restore(name)[1].state_dict(), stored.load(archive_of(name), f"{name}.state.pt")["optimizer"]
    assert {group["format_version"] for group in found["param_groups"]} == {2}
    for number, entries in saved["state"].items():
        for key in entries.keys() - {"tensors/trace"}:
            own, was = found["state"][number][key], entries[key]
            assert_same(*([own[7:], was[7:]] if key == "tensors/signals" else [own, was]))


@pytest.mark.parametrize("name", sorted(NORMALIZED))
def test_a_migrated_kfac_keeps_its_curvature_its_momentum_and_its_count(name):
    found, saved = resumed(name)[1].state_dict(), stored.load(archive_of(name), f"{name}.state.pt")["optimizer"]
    assert {group["format_version"] for group in found["param_groups"]} == {3}
    assert_same(
        *([each["param_groups"][0]["shared_state"][key] for key in ("count", "terms")] for each in (found, saved))
    )
    for number, entries in saved["state"].items():
        own = found["state"][number]
        for key in entries.keys() & {*"AGD", "weight"}:
            assert_same(own[key], entries[key])
        if "tensors/momentum" in own:
            assert (
                torch.cosine_similarity(own["tensors/momentum"].flatten(), entries["velocity"].flatten(), 0, 0) > 0.9999
            )


@pytest.mark.parametrize("name", sorted(NORMALIZED))
def test_an_unpickled_kfac_is_migrated_as_its_state_dict_is(name):
    for run in (both := [resumed(name), unpickled(name)]):
        runs.go_on(run)
    assert_same(*(runs.snapshot(run[0]) for run in both))


def test_a_migrated_table_stays_tied_and_takes_no_limit():
    model, optimizer, _ = resumed("helm_tied")
    tokens, places = (Signals(*optimizer.state[param]["tensors/signals"].tolist()) for param in list(model)[:2])
    assert (tokens.output, tokens.max_step, places.output, places.max_step) == (2, 0, 0, 0)


@pytest.mark.parametrize(("given", "limit"), [(1.0, 0), (2.0**-10, 2.0**-10)])
def test_a_small_stored_rate_is_adamws_only_if_the_optimizer_was_given_one(given, limit):
    """Else it is the end of a schedule that the loop wrote, and full steps would undo the run."""
    saved = stored.load("second_formats", "helm_tied.state.pt")["optimizer"]
    for group in saved["param_groups"]:
        group["lr"] = 2.0**-10
    model, optimizer, _ = runs.tied(partial(torchlopt.Helm, lr=given))
    optimizer.load_state_dict(saved)
    assert Signals(*optimizer.state[model[0]]["tensors/signals"]).max_step == limit


def test_a_learned_optimizer_that_named_no_weights_follows_helm_v1_and_one_that_did_refuses():
    assert_goes_on("learned_default", resumed("learned_default", partial(runs.tied, torchlopt.LearnedOptimizer)))
    with pytest.raises(ValueError, match="saved by the rule 'helm:"):
        resumed("learned_default", runs.SECOND_RUNS["learned_helm_v2"])


def test_a_refused_load_leaves_the_default_weights_in_place():
    saved = stored.load("second_formats", "learned_default.state.pt")["optimizer"]
    saved["state"][0]["tensors/history"] = torch.ones(1)
    refused, untouched = (runs.tied(torchlopt.LearnedOptimizer) for _ in range(2))
    with pytest.raises(ValueError, match="another model"):
        refused[1].load_state_dict(saved)
    for run in (refused, untouched):
        runs.go_on(run)
    assert_same(runs.snapshot(refused[0]), runs.snapshot(untouched[0]))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("name", "options"), [("helm_tied", {}), ("normalized", {"allow_partial_load": True})])
def test_a_distributed_checkpoint_gives_what_the_state_dict_does(name, options, tmp_path):
    stored.extract("second_formats", tmp_path)
    model, optimizer, _ = ALL_RUNS[name]()
    get_optimizer_state_dict(model[:-1] if name == "helm_tied" else model, optimizer)
    state = optimizer.state_dict()
    state["state"] = {str(number): entries for number, entries in state["state"].items()}
    dcp.load({"optimizer": state}, checkpoint_id=tmp_path / f"{name}.dcp", planner=dcp.DefaultLoadPlanner(**options))
    optimizer.load_state_dict(state | {"state": {int(number): entries for number, entries in state["state"].items()}})
    found, expected = optimizer.state_dict(), resumed(name)[1].state_dict()
    # It reads no entry that today's state lacks, such as K-FAC's velocity. The signals are made anew at the next step.
    for entries in (*found["state"].values(), *expected["state"].values()) if name in NORMALIZED else ():
        entries.update({"tensors/momentum": None, "tensors/signals": None})
    assert_same(found, expected)


def test_a_curvature_file_holds_its_matrix(tmp_path):
    stored.extract("second_formats", tmp_path)
    found = kfac.FittedCurvature.load(tmp_path / "curvature.safetensors").logdet(damping=0.1)
    torch.testing.assert_close(found, stored.load("second_formats", "logdet.pt"))
