"""What a step of Helm asks of a GPU, counted without one, and held under a budget."""

import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks import footprint, launches
from tests.helpers import ROOT
from tests.learned.test_helm_kernels import HAS_CUDA

pytest.importorskip("triton", reason="pip install --no-deps triton")

PASSES_OVER_ELEMENTS = {"measure", "sum_grams", "whiten_tiles", "whiten_vectors", "apply"}
PRODUCTS = {"sum_grams", "whiten_tiles", "refresh_roots"}


def test_launches_are_few_and_do_not_grow_with_the_tensors():
    few, many = (
        len(launches.launches_of_a_step(footprint.helm, shapes)) for shapes in (footprint.GPT2[:14], footprint.GPT2)
    )
    assert few == many <= 25


@pytest.mark.parametrize("shapes", [footprint.gpt2_layer(), [(1_000_000, 16)], [(16, 1_000_000)], [(4160, 4160)]])
def test_the_kernels_need_under_a_tenth_of_the_parameters_memory(shapes):
    assert 0 < footprint.extra_memory(footprint.helm, shapes, triton=True) < 0.1


@pytest.mark.parametrize("shapes", [[(256, 256)] * 16, pytest.param([(1_000_000, 16)], marks=pytest.mark.slow)])
def test_the_plain_code_needs_under_one_copy(shapes):
    assert 0.1 < footprint.extra_memory(footprint.helm, shapes, triton=False) < 1


@pytest.mark.slow
@pytest.mark.skipif(HAS_CUDA, reason="only the interpreter shows each access")
def test_a_step_moves_at_most_70_bytes_an_element():
    # 60 are the passes themselves. The rest is the factors, of which this matrix has twice GPT-2's share.
    assert 60 < footprint.traffic(footprint.helm, [(576, 576)])[0] <= 70


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "dtype"), [(80, "float32"), (90, "float32"), (80, "bfloat16"), (90, "float16")]
)
def test_every_program_compiles_with_wide_loads_tensor_cores_and_no_spills(architecture, dtype):
    command = [sys.executable, "-m", __name__, str(architecture), dtype]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, cwd=ROOT, text=True)
    found = [
        (name, aligned, launches.Compiled(*numbers)) for name, aligned, numbers in map(json.loads, output.splitlines())
    ]
    assert {name for name, aligned, _ in found if aligned} == PASSES_OVER_ELEMENTS
    for name, aligned, compiled in found:
        # The most that every GPU since sm_80 gives one program.
        assert compiled.shared <= 99 * 1024
        assert compiled.spilled == 0 or name == "refresh_roots"
        assert (compiled.tensor_core_products > 0) == (name in PRODUCTS)
        assert compiled.wide_loads >= 8 or not aligned


if __name__ == "__main__":
    for launch in launches.launches_of_a_step(
        footprint.helm, [(8192, 64), (64,), (9, 7), (7,)], getattr(torch, sys.argv[2])
    ):
        if launch.program is not None:
            print(
                json.dumps(
                    [launch.name, launch.constants.get("ALIGNED"), launches.compile_for(launch, int(sys.argv[1]))]
                )
            )
