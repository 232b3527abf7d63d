"""What a step of Helm asks of a GPU, counted without one, and held under a budget."""

import json
import math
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


@pytest.mark.parametrize("make", [footprint.helm, footprint.helm2])
def test_launches_are_few_and_do_not_grow_with_the_tensors(make):
    few, many = (len(launches.launches_of_a_step(make, shapes)) for shapes in (footprint.GPT2[:14], footprint.GPT2))
    assert few == many <= 25


@pytest.mark.parametrize("shapes", [footprint.gpt2_layer(), [(1_000_000, 16)], [(16, 1_000_000)], [(4160, 4160)]])
def test_the_kernels_need_under_a_tenth_of_the_parameters_memory(shapes):
    assert 0 < footprint.extra_memory(footprint.helm, shapes, triton=True) < 0.1


@pytest.mark.parametrize("shapes", [footprint.GPT2, [(1_000_000, 16)], [(16, 1_000_000)], [(8320, 8320)]])
def test_the_second_designs_kernels_need_25_mb_for_the_roots_and_little_more(shapes):
    size = 4 * sum(map(math.prod, shapes))
    assert 0 < footprint.extra_memory(footprint.helm2, shapes, triton=True) * size < 25.2e6 + 0.02 * size


@pytest.mark.parametrize("make", [footprint.helm, footprint.helm2])
@pytest.mark.parametrize("shapes", [[(256, 256)] * 16, pytest.param([(1_000_000, 16)], marks=pytest.mark.slow)])
def test_the_plain_code_needs_under_one_copy(make, shapes):
    assert 0 < footprint.extra_memory(make, shapes, triton=False) < 1


@pytest.mark.slow
@pytest.mark.skipif(HAS_CUDA, reason="only the interpreter shows each access")
def test_a_step_moves_at_most_70_bytes_an_element():
    # 60 are the passes themselves. The rest is the factors, of which this matrix has twice GPT-2's share.
    assert 60 < footprint.traffic(footprint.helm, [(576, 576)])[0] <= 70


def compiled_programs(design, architecture, dtype):
    command = [sys.executable, "-m", __name__, design, str(architecture), dtype]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, cwd=ROOT, text=True)
    rows = map(json.loads, output.splitlines())
    return [(name, aligned, launches.Compiled(*numbers)) for name, aligned, numbers in rows]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "dtype"), [(80, "float32"), (90, "float32"), (80, "bfloat16"), (90, "float16")]
)
def test_every_program_compiles_with_wide_loads_tensor_cores_and_no_spills(architecture, dtype):
    found = compiled_programs("helm", architecture, dtype)
    assert {name for name, aligned, _ in found if aligned} == PASSES_OVER_ELEMENTS
    for name, aligned, compiled in found:
        # The most that every GPU since sm_80 gives one program.
        assert compiled.shared <= 99 * 1024
        assert compiled.spilled == 0 or name == "refresh_roots"
        assert (compiled.tensor_core_products > 0) == (name in PRODUCTS)
        assert compiled.wide_loads >= 8 or not aligned


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "dtype"), [(80, "bfloat16"), (90, "float32")])
def test_the_second_designs_programs_compile_too_and_hardly_spill(architecture, dtype):
    found = compiled_programs("helm2", architecture, dtype)
    assert {name for name, aligned, _ in found if aligned} == {"measure", "sum_grams", "move_tiles", "move_tables"}
    for name, aligned, compiled in found:
        assert compiled.shared <= 99 * 1024
        assert compiled.spilled <= 64, name
        assert (compiled.tensor_core_products > 0) == (name in {"sum_grams", "move_tiles", "refresh_roots"})
        assert compiled.wide_loads >= 4 or not aligned


if __name__ == "__main__":
    design, architecture, dtype = sys.argv[1:]
    large = {"helm": [(8192, 64)], "helm2": [(8320, 128), (256, 256)]}[design]
    shapes = [*large, (64,), (9, 7), (7,)]
    for launch in launches.launches_of_a_step(getattr(footprint, design), shapes, getattr(torch, dtype)):
        if launch.program is not None:
            compiled = launches.compile_for(launch, int(architecture))
            print(json.dumps([launch.name, launch.constants.get("ALIGNED"), compiled]))
