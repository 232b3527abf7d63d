"""The controller has one source: whatever is changed in its Python, every kernel follows."""

import inspect
import warnings

import pytest
import torch
from torch import nn

from tests.helm.backends import Backend, backend_fixture
from tests.helpers import HAND_MADE
from torchlopt import Helm
from torchlopt.learned.helm import controller, schedule, step_size

backend = backend_fixture("CPUHelm", "TorchHelm", "TritonHelm")
compiled = backend_fixture("CPUHelm", "TritonHelm")
SHAPES = [(6, 8), (512,), (3, 4)]


def edit(monkeypatch, module, old, new):
    """As if that one place in its file had been changed before the import."""
    source, edited = inspect.getsource(module), {"__name__": module.__name__}
    assert source.count(old) == 1
    exec(source.replace(old, new), edited)
    for name, value in edited.items():
        if inspect.isfunction(value) and value.__module__ == module.__name__:
            monkeypatch.setattr(module, name, value)


def first_change(backend):
    first = backend.tensors(SHAPES)
    params = [nn.Parameter(each.clone()) for each in first]
    optimizer = Helm(params, 10, weight_decay=0, weights=HAND_MADE, fused=backend.is_fused)
    backend.steps(params, optimizer, [backend.tensors(SHAPES, 1)])
    return [param.detach() - start for param, start in zip(params, first, strict=True)]


@pytest.mark.parametrize(
    ("module", "old", "new", "factors"),
    [
        (step_size, "-3.9 - 0.5 * width", "-4.9 - 0.5 * width", [1, 1 / torch.e, 1]),
        (schedule, "(length / 1000)", "(length / 16000)", [2, 2, 2]),
    ],
    ids=["controller", "schedule"],
)
def test_one_edited_constant_changes_the_step(backend, monkeypatch, module, old, new, factors):
    before = first_change(backend)
    edit(monkeypatch, module, old, new)
    for found, change, factor in zip(first_change(backend), before, factors, strict=True):
        assert float(found.norm() / change.norm()) == pytest.approx(factor, rel=1e-3)


@pytest.mark.parametrize(
    "formula",
    [
        "(x - x.mean()).sign() + (x / x.amax()).log1p() + x.clamp(min=4, max=6.5) ** 2 / 9 + x.square().pow(-0.3)",
        "-x % 4 + x % -4 + (x >= 6) + (x != 3) + (x <= 3) + (x - x.sum() / 2).relu().amax() + 1",
    ],
    ids=["functions", "operators"],
)
def test_each_traced_operation_gives_what_torch_does(compiled, monkeypatch, formula):
    edit(monkeypatch, controller, "step=step,\n", f"step=step * (lambda x: {formula})(shapes.rows),\n")
    compiled.check(compiled.tensors(SHAPES), 1)


def test_more_tensors_than_lanes_share_one_mean(compiled):
    compiled.check(compiled.tensors([(3,)] * 128 + [(2, 2)]), 1)


@pytest.mark.parametrize("formula", ["step.cos()", "step.sum(0)", "(step if step.amax() > 0 else -step)"])
def test_what_cannot_be_traced_runs_in_plain_torch_with_a_warning(monkeypatch, formula):
    edit(monkeypatch, controller, "step=step,\n", f"step=step * {formula},\n")
    fallback = Backend("TorchHelm")
    fallback.is_fused = True
    with pytest.warns(RuntimeWarning, match="cannot run its controller.*tracing.py"):
        fallback.check(fallback.tensors(SHAPES), 2)


def test_the_controller_as_it_ships_needs_no_fallback(compiled):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert first_change(compiled)[0].any()
