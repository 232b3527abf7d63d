"""Routing Helm's step to one of its three kernels."""

import importlib.util

import pytest
import torch
from torch import nn

import torchlopt
from tests.helpers import HELM2, randn, random_theta, run
from torchlopt._tree import tree_map
from torchlopt.learned.kernels import dispatch, loader

THETA = random_theta(HELM2)
HAS_CUDA = torch.cuda.is_available()
TRITON = [pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="pip install --no-deps triton")]
TRITON += [] if HAS_CUDA else [pytest.mark.slow]


class Backend:
    def __init__(self, name):
        self.name, self.device = name, "cuda" if HAS_CUDA and not name.startswith("CPU") else "cpu"
        self.is_fused = not name.startswith("Torch")
        # On a GPU the products have TF32 inputs, whose rounding the roots of a thin matrix amplify to 2%.
        self.tolerance = 3e-2 if HAS_CUDA and name.startswith("Triton") else 1e-3

    def tensors(self, shapes, seed=0, dtype=torch.float32):
        return [randn(*shape, seed=100 * seed + place).to(self.device, dtype) for place, shape in enumerate(shapes)]

    def optimizer(self, tensors, **settings):
        params = [nn.Parameter(tensor.clone()) for tensor in tensors]
        return params, torchlopt.LearnedOptimizer(params, (HELM2, THETA), 20, fused=self.is_fused, **settings)

    def steps(self, params, optimizer, grads):
        if HAS_CUDA and self.name == "CPUHelm" and not loader.library():
            pytest.skip("gpu-check runs with no install, and so with no CPU kernel")
        for each in grads:
            for param, grad in zip(params, each, strict=True):
                param.grad = torch.empty_like(param).copy_(grad)
            optimizer.step()
        assert type(optimizer._cache["plan"].step.bound.kernel).__name__ == self.name

    def check(self, first, steps, gradient=None, **marks):
        shapes = [tensor.shape for tensor in first]
        grads = [gradient(step) if gradient else self.tensors(shapes, step + 1) for step in range(steps)]
        params, optimizer = self.optimizer(first, **marks)
        self.steps(params, optimizer, grads)
        first, grads = tree_map(lambda tensor: tensor.cpu().double(), (first, grads))
        expected = run(HELM2.opt_fn(THETA), first, grads, **marks)
        for found, wanted, start in zip(params, expected, first, strict=True):
            assert (found.cpu() - wanted).norm() <= self.tolerance * (wanted - start).norm()


def backend_fixture(*names):
    @pytest.fixture(params=[pytest.param(name, marks=TRITON if "Triton" in name else ()) for name in names])
    def fixture(request):
        with dispatch.triton_anywhere("Triton" in request.param):
            yield Backend(request.param)

    return fixture
