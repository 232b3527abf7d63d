"""What the compiler makes of the Triton programs, for each card. It needs no GPU."""

import importlib
import os
import subprocess
import sys
import traceback
from unittest import mock

import pytest
import torch

import torchlopt
from benchmarks.launches import compile_for, launches_of_a_step
from tests.helpers import FUSED_RULES, HELM2, ROOT, rule_id, seeded
from torchlopt import learned
from torchlopt.learned.kernels import cards

triton = pytest.importorskip("triton", reason="pip install --no-deps triton")

# The kilobytes of shared memory that one program may have.
SHARED = {
    "sm_75": 64,
    "sm_80": 163,
    "sm_89": 99,
    "sm_90": 227,
    "sm_100": 227,
    "gfx90a": 64,
    "gfx942": 64,
    "gfx1100": 64,
}
MATRIX, VECTOR, CONVOLUTION, ODD, HEAD = (256, 768), (768,), (64, 32, 3, 3), (7, 5, 3), (8320, 128)
OVER_ELEMENTS, WITH_PRODUCTS = ("sum_squares", "accumulate", "apply"), ("sum_grams", "move_tiles", "refresh_roots")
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


def programs(rule, shapes, dtype=torch.float32, card=None, names=None):
    """The Triton launches of a step, as the library chooses them for that card."""
    with mock.patch.object(cards, "card_of", return_value=card):
        found = launches(rule, shapes, dtype)
    return [each for each in found if each.program and (names is None or each.name in names)]


def in_a_compiler(check, *arguments):
    """Run it in a process in which the interpreter is off."""
    command, environment = [sys.executable, "-m", __name__, check.__name__, *arguments], {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("rule", [*FUSED_RULES, learned.Celo()], ids=rule_id)
def test_launches_do_not_grow_with_the_tensors_and_nothing_reads_the_device(rule):
    few, many = (launches(rule, [(3,), (4, 8), (4, 3, 2)] * copies) for copies in (2, 10))
    assert "apply" in [launch.name for launch in few]
    assert len(few) == len(many)


def test_celo_needs_twenty_launches_at_most_on_a_transformer():
    assert len(launches(learned.Celo(), [MATRIX, VECTOR])) <= 20


@pytest.mark.slow
@pytest.mark.parametrize("card", SHARED)
def test_the_programs_fit_a_card_or_are_never_tried_on_it(card):
    output = in_a_compiler(check_fit, card)
    assert ("helm2 fits" in output) == (card not in ("sm_75", "gfx90a", "gfx1100"))
    assert ("adafac_mlp fits" in output) == card.startswith("sm_")


def decides_the_fit(launch):
    """Tiles take long to compile. Those of an odd head need the most memory, and an aligned matrix's are the usual."""
    return launch.name != "move_tiles" or launch.constants["TALL"] != launch.constants["ALIGNED"]


def check_fit(card):
    """Only products need much shared memory, and most at the largest blocks."""

    def fits(launch):
        compiled = compile_for(launch, card)
        print(launch.name, launch.constants, compiled)
        return compiled.shared <= 1024 * SHARED[card] and compiled.tensor_memory_columns <= 512

    for rule, shapes, names in [
        (HELM2, [HEAD, (256, 256), (130, 67), (1025, 67)], WITH_PRODUCTS),
        (learned.AdafacMLP(64), [MATRIX], ["apply"]),
    ]:
        if tried := programs(rule, shapes, card=card, names=names):
            assert all(map(fits, filter(decides_the_fit, tried)))
            print(rule.name, "fits")
        elif rule is HELM2:
            # If a later Triton can build them for this card, it should be served.
            tiles = programs(rule, shapes, names=["move_tiles"])
            if card.startswith("sm_"):
                assert not compile_for(tiles[0], card).tensor_core_products
            else:
                with pytest.raises(triton.CompilationError) as refusal:
                    fits(tiles[0])
                assert "Got tf32" in "".join(traceback.format_exception(refusal.value))


@pytest.mark.slow
@pytest.mark.parametrize(("card", "dtype"), [("sm_80", "bfloat16"), ("sm_90", "float32")])
def test_the_programs_hardly_spill_and_have_wide_loads_and_tensor_cores(card, dtype):
    assert in_a_compiler(check_quality, card, dtype).count(" apply ") == sum(len(shapes) for _, shapes, _ in CASES)


def check_quality(card, helms_dtype):
    helms = programs(HELM2, [HEAD, (256, 256), (64,), (9, 7), (7,)], getattr(torch, helms_dtype), card)
    aligned = {launch.name for launch in helms if launch.constants.get("ALIGNED")}
    assert aligned == {"measure", "sum_grams", "move_tiles", "move_tables"}
    for launch in helms:
        compiled = compile_for(launch, card)
        print(launch.name, launch.constants, compiled)
        assert compiled.spilled <= 64
        assert compiled.shared <= (99 if launch.name in WITH_PRODUCTS else 32) * 1024
        assert (compiled.tensor_core_products > 0) == (launch.name in WITH_PRODUCTS)
        assert compiled.wide_loads >= 4 or not launch.constants.get("ALIGNED")
    for rule, shapes, dtype in CASES:
        for launch in programs(rule, shapes, dtype):
            compiled, constants = compile_for(launch, card), launch.constants
            print(rule.name, launch.name, constants, compiled)
            assert compiled.spilled == 0
            assert compiled.shared <= (99 if constants.get("HIDDEN", 0) > 4 else 32) * 1024
            assert bool(compiled.tensor_core_products) == (constants.get("HIDDEN", 0) > 4)
            if launch.name in OVER_ELEMENTS and constants["ALIGNED"] and constants.get("HIDDEN", 0) <= 32:
                # Four elements in half precision are 8 bytes, which leaves the four accumulators.
                least = 6 if dtype is torch.float32 else 0 if launch.name == "sum_squares" else 4
                assert compiled.wide_loads >= least


@pytest.mark.slow
def test_the_cache_key_follows_the_tables_columns_and_the_controller():
    first, edited = (dict(map(str.split, in_a_compiler(print_keys, each).splitlines())) for each in ("", "edited"))
    assert {name for name in first if first[name] == edited[name]} == {"add_up"}


def print_keys(is_edited):
    """As after an upgrade that changes no line of Triton."""
    from torchlopt.learned.helm import observations, records

    if is_edited:
        fields = records.Controls._fields
        with mock.patch.object(records.Controls, "_fields", (*fields[:-2], fields[-1], fields[-2])):
            importlib.import_module("torchlopt.learned.helm.cuda.rows")
        observations.LEAST_SIZE *= 2
    for launch in programs(HELM2, [HEAD, VECTOR]):
        if launch.name != "after_step":
            print(launch.name, launch.program.cache_key)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
