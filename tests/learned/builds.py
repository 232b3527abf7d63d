"""Routing every compiled step to one build of the kernels."""

from contextlib import nullcontext

import pytest
import torch

from tests.helpers import randn
from torchlopt.learned.kernels import dispatch, loader

TRITON = pytest.param("triton", marks=[] if torch.cuda.is_available() else [pytest.mark.slow])


class Build:
    def __init__(self, name):
        self.is_triton = name == "triton"
        self.device = "cuda" if self.is_triton and torch.cuda.is_available() else "cpu"


def hasten_interpreter(monkeypatch):
    """At every call of a helper it patches Triton's language again, which takes most of its time. Once is enough."""
    from triton.runtime.interpreter import InterpretedFunction

    call, called = InterpretedFunction.__call__, set()

    def quick_call(self, *arguments, **keywords):
        if self in called:
            return self.rewrite()(*arguments, **keywords)
        called.add(self)
        return call(self, *arguments, **keywords)

    monkeypatch.setattr(InterpretedFunction, "__call__", quick_call)


@pytest.fixture(params=[*loader.instruction_sets(), TRITON])
def kernel(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton", reason="pip install --no-deps triton")
        hasten_interpreter(monkeypatch)
    else:
        library = loader.open_library(request.param)
        monkeypatch.setattr(loader, "library", lambda: library)
    with dispatch.triton_anywhere() if request.param == "triton" else nullcontext():
        yield Build(request.param)


def tensors(shapes, device="cpu", dtype=torch.float32):
    return [randn(*shape, seed=index).to(device, dtype) for index, shape in enumerate(shapes)]
