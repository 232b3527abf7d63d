"""What the compiler makes of the per-element rules' Triton programs. It needs no GPU."""

import os
import subprocess
import sys

import pytest
import torch

import torchlopt
from benchmarks.launches import compile_for, launches_of_a_step
from tests.helpers import FUSED_RULES, ROOT, rule_id, seeded
from torchlopt import learned

pytest.importorskip("triton", reason="pip install --no-deps triton")

MATRIX, VECTOR, CONVOLUTION, ODD = (256, 768), (768,), (64, 32, 3, 3), (7, 5, 3)
OVER_ELEMENTS = ("sum_squares", "accumulate", "apply")
CASES = [
    (learned.Celo(), [MATRIX, VECTOR, ODD], torch.float32),
    (learned.VeLO(), [CONVOLUTION], torch.bfloat16),
    (learned.AdafacMLP(32), [MATRIX], torch.float32),
    (learned.AdafacMLP(64), [MATRIX], torch.float32),
    (learned.MLP(), [VECTOR], torch.float16),
]


def launches(rule, shapes, dtype=torch.float32):
    weights = rule, rule.init(seeded())
    return launches_of_a_step(lambda params: torchlopt.LearnedOptimizer(params, weights, 100), shapes, dtype)


@pytest.mark.parametrize("rule", [*FUSED_RULES, learned.Celo()], ids=rule_id)
def test_launches_do_not_grow_with_the_tensors_and_nothing_reads_the_device(rule):
    few, many = (launches(rule, [(3,), (4, 8), (4, 3, 2)] * copies) for copies in (2, 10))
    assert "apply" in [launch.name for launch in few]
    assert len(few) == len(many)


def test_celo_needs_twenty_launches_at_most_on_a_transformer():
    assert len(launches(learned.Celo(), [MATRIX, VECTOR])) <= 20


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["80", "90"])
def test_programs_spill_nothing_and_have_wide_loads_and_tensor_cores(architecture):
    # It needs a process in which the interpreter is off.
    command, environment = [sys.executable, "-m", __name__, architecture], os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(" apply ") == sum(len(shapes) for _, shapes, _ in CASES)


def check_programs(architecture):
    for rule, shapes, dtype in CASES:
        for launch in filter(lambda launch: launch.program, launches(rule, shapes, dtype)):
            compiled, constants = compile_for(launch, architecture), launch.constants
            print(rule.name, launch.name, constants, compiled)
            assert compiled.spilled == 0
            # The most that every GPU since sm_80 gives one program.
            assert compiled.shared <= 99 * 1024
            assert bool(compiled.tensor_core_products) == (constants.get("HIDDEN", 0) > 4)
            if launch.name in OVER_ELEMENTS and constants["ALIGNED"] and constants.get("HIDDEN", 0) <= 32:
                # Four elements in half precision are 8 bytes, which leaves the four accumulators.
                least = 6 if dtype is torch.float32 else 0 if launch.name == "sum_squares" else 4
                assert compiled.wide_loads >= least


if __name__ == "__main__":
    check_programs(int(sys.argv[1]))
