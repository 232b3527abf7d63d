"""A program, command line or config that was written against the release still works."""

import json
import pkgutil

import pytest

from tests.helpers import ROOT
from tests.release import stored, surface, writers


@pytest.fixture(params=writers.SURFACES.values())
def released(request):
    return json.loads((stored.DATA / request.param).read_text("utf-8"))


def test_public_names_stay_compatible(released):
    for package, names in released["packages"].items():
        assert not list(surface.breaks({"members": names}, {"members": surface.names_in(package)}, package))


@pytest.mark.parametrize(
    ("changed", "problem"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: 0, None),
        (lambda a=0, b=1, c=2: 0, None),
        (lambda a, b=1: 0, "c is gone"),
        (lambda a, renamed=1, *, c=2: 0, "b is gone"),
        (lambda a, d=0, b=1, *, c=2: 0, "the position of b"),
        (lambda a, *, b=1, c=2: 0, "the position of b"),
        (lambda a, /, b=1, *, c=2: 0, "a is gone"),
        (lambda a, b=5, *, c=2: 0, "the default of b"),
        (lambda a, b, *, c=2: 0, "the default of b"),
        (lambda a, b=1, *, c=2, d: 0, "d is new"),
        (3, "can no longer be called"),
        (None, "package.f is gone"),
    ],
)
def test_the_check_tells_a_break_from_an_addition(changed, problem):
    old = {"members": {"f": surface.describe(lambda a, b=1, *, c=2: 0)}}
    new = {"members": {"added": {}} | ({} if changed is None else {"f": surface.describe(changed)})}
    found = "\n".join(surface.breaks(old, new, "package"))
    assert problem in found if problem else not found


def test_commands_and_flags_stay(released):
    pytest.importorskip("hydra")
    assert set(released["commands"]) <= set(surface.command_names())
    for command, flags in released["flags"].items():
        assert set(flags) <= set(surface.flags_of(command))


def test_config_keys_stay(released):
    pytest.importorskip("yaml")
    lost = {name: set(keys) - set(surface.config_keys(ROOT / "conf" / name)) for name, keys in released["conf"].items()}
    assert not {name: keys for name, keys in lost.items() if keys}


@pytest.mark.parametrize("package", ["torchlopt", "torch", pytest.param("pytorch_optimizer", marks=pytest.mark.slow)])
def test_released_targets_import(released, package):
    pytest.importorskip("hydra")
    pytest.importorskip(package)
    targets = [target for target in released["targets"] if target.startswith(f"{package}.")]
    assert targets
    assert all(callable(pkgutil.resolve_name(target)) for target in targets)
