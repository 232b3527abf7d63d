"""The controller's traced programs as Triton programs: one launch each, with a lane for each tensor."""

import functools
import hashlib
import linecache
from collections.abc import Iterable, Iterator
from typing import Any

import triton
import triton.language as tl

from torchlopt.learned.helm.steering import TABLES
from torchlopt.learned.helm.tracing import Instruction

_FORMS = {
    "weight": "tl.load(weights + {})",
    "load": "tl.load(table{} + {})",
    "load_integer": "tl.load(table{}.to(tl.pointer_type(tl.int64))).to(tl.float32)",
    "store": "tl.store(table{1} + {2}, {0}, exists)",
    "copy": "{}",
    "where": "tl.where({} != 0, {}, {})",
    **{
        name: f"{{}} {sign} {{}}"
        for name, sign in {"add": "+", "sub": "-", "mul": "*", "div": "/", "fmod": "%"}.items()
    },
    **{name: f"tl.where({{}} {sign} {{}}, 1.0, 0.0)" for name, sign in {"lt": "<", "le": "<=", "eq": "=="}.items()},
    **{name: f"tl.{name}({{}}, {{}})" for name in ("maximum", "minimum")},
    **{name: f"tl.{name}({{}})" for name in ("abs", "sqrt", "exp", "log")},
    "tanh": "1 - 2 / (tl.exp(2 * tl.minimum({}, 20.0)) + 1)",
}
# What each starts from, and how it takes in some lanes.
_REDUCTIONS = {
    "sum": ("0.0", "{0} + tl.sum(tl.where(exists, {1}, 0.0))"),
    "amax": ("-3e38", "tl.maximum({0}, tl.max(tl.where(exists, {1}, -3e38)))"),
}
_HEAD = """\
def {name}(rows, tensor_count, weights, weight_count, is_wanted):
    particle = tl.program_id(0).to(tl.int64)
    weights += particle * weight_count
    tensor_count = tl.where(tl.load(is_wanted), tensor_count, 0)
"""
# A spare lane repeats the last tensor, so that no load needs a mask.
_LOOP = f"""\
    for first in range(0, tensor_count, 128):
        exists = first + tl.arange(0, 128) < tensor_count
        row = rows + (particle * tensor_count + tl.minimum(first + tl.arange(0, 128), tensor_count - 1)) * {len(TABLES)}
"""


@functools.lru_cache(maxsize=32)
def triton_program(name: str, program: tuple[Instruction, ...]) -> Any:
    """Launch one for each particle. Where `is_wanted` points at False, it does nothing."""
    source = _HEAD.format(name=name) + "".join(_passes(program))
    # Triton reads a function's source, which linecache can hold without a file.
    path = f"<helm {hashlib.sha256(source.encode()).hexdigest()}>"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    namespace: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, path, "exec"), namespace)
    return triton.jit(do_not_specialize=["tensor_count", "weight_count"])(namespace[name])


def _passes(program: tuple[Instruction, ...]) -> Iterator[str]:
    """A pass over the tensors for the reductions of each depth, and one for the stores. Each computes what it needs."""
    depths: list[int] = []
    for operation, operands, _ in program:
        depths.append(max((depths[each] for each in operands), default=0) + (operation in _REDUCTIONS))
    for depth in range(1, max(depths) + 1):
        due = [place for place, each in enumerate(program) if each.operation in _REDUCTIONS and depths[place] == depth]
        yield from (f"    v{place} = {_REDUCTIONS[program[place].operation][0]}\n" for place in due)
        yield from _loop(program, due)
    yield from _loop(program, [place for place, each in enumerate(program) if each.operation == "store"])


def _loop(program: tuple[Instruction, ...], results: Iterable[int]) -> Iterator[str]:
    needed = set(results)
    for place in range(max(needed), -1, -1):
        if place in needed:
            needed.update(each for each in program[place].operands if program[each].operation not in _REDUCTIONS)
    accesses = [program[place] for place in needed if program[place].operation in ("load", "load_integer", "store")]
    yield _LOOP
    for table in sorted({each.numbers[0] for each in accesses}):
        yield f"        table{table} = tl.load(row + {table}).to(tl.pointer_type(tl.float32))\n"
    for place in sorted(needed):
        if program[place].operation != "constant":
            yield f"        v{place} = {_expression(program, place)}\n".replace(f"v{place} = tl.store", "tl.store")


def _expression(program: tuple[Instruction, ...], place: int) -> str:
    operation, operands, numbers = program[place]
    names = [
        repr(program[each].numbers[0]) if program[each].operation == "constant" else f"v{each}" for each in operands
    ]
    if operation in _REDUCTIONS:
        return _REDUCTIONS[operation][1].format(f"v{place}", *names)
    if operation == "dot":
        # Triton parses a long sum by recursion, so each term gets a line.
        terms = [f"{name} * tl.load(weights + {numbers[0] + k * numbers[1]})" for k, name in enumerate(names)]
        return f"\n        v{place} += ".join(terms)
    return _FORMS[operation].format(*names, *numbers)
