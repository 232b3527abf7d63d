"""A traced program as torch operations, each of which does all the instructions of its kind that are ready.

The controller then takes half the launches that its own code would.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchlopt.learned.helm.tracing import Instruction
from torchlopt.learned.kernels.tensor_table import upload

# Operations that one kind serves. An integer stands for that operand, and a float for itself.
_ALIKE: dict[str, tuple[str, tuple[float, ...]]] = {
    "add": ("addcmul", (0, 1, 1.0)),
    "sub": ("addcmul", (0, 1, -1.0)),
    "mul": ("addcmul", (0.0, 0, 1)),
    "maximum": ("clamp", (0, 1, math.inf)),
    "minimum": ("clamp", (0, -math.inf, 1)),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "dot": torch.mm,
    "where": lambda condition, first, second, out: torch.where(condition != 0, first, second, out=out),
    "sum": lambda rows, out: out.copy_(rows.sum(1, keepdim=True)),
    "amax": lambda rows, out: out.copy_(rows.amax(1, keepdim=True)),
}
_LOADS, _GIVEN = ("load", "load_integer"), ("constant", "weight")


class BatchedProgram:
    """Each value is a row of one table, with a column for each tensor of the model.

    Args:
        theta: All the weights, as the program numbers them.
        like: Has an entry for each tensor, and gives the dtype and the device.
    """

    def __init__(self, program: tuple[Instruction, ...], theta: list[float], like: Tensor) -> None:
        instructions, levels = _scheduled(program)
        loads, given, stores = (
            {place: each for place, each in enumerate(instructions) if each.operation in kinds}
            for kinds in (_LOADS, _GIVEN, ("store",))
        )
        order = [*loads, *given, *(place for level in levels for group in level for place in group)]
        self._rows = {place: row for row, place in enumerate(order)}
        self._values, self._theta = like.new_zeros(len(order), len(like)), theta
        numbers = [theta[int(number)] if kind == "weight" else number for kind, _, (number,) in given.values()]
        self._values[len(loads) : len(loads) + len(given)] = upload(numbers, like.device, like.dtype)[:, None]
        self._loads = [tuple(map(int, each.numbers)) for each in loads.values()]
        self._stored = upload([self._rows[each.operands[0]] for each in stores.values()], like.device)
        self._calls = [call for level in levels for call in self._calls_for(instructions, level)]

    def __call__(self, tables: Mapping[int, Tensor]) -> Tensor:
        """What it stores, a column each. The tables have a row for each tensor, or one for all."""
        count = self._values.shape[1]
        columns = {number: table.expand(count, -1).unbind(1) for number, table in tables.items()}
        torch.stack([columns[table][column] for table, column in self._loads], out=self._values[: len(self._loads)])
        for call in self._calls:
            call()
        return self._values[self._stored].mT

    def _calls_for(self, instructions: list[Instruction], level: list[list[int]]) -> list[Callable[[], Any]]:
        """One launch gathers the operands of all the groups."""
        values, calls = self._values, []
        wanted = [self._operand_rows([instructions[place] for place in group]) for group in level]
        index = [row for operands in wanted for rows in operands if len(rows) > 1 for row in rows]
        gathered = values.new_zeros(len(index), values.shape[1])
        if index:
            calls.append(functools.partial(torch.index_select, values, 0, upload(index, values.device), out=gathered))
        parts = iter(gathered.split([len(rows) for operands in wanted for rows in operands if len(rows) > 1]))
        for group, operands in zip(level, wanted, strict=True):
            kind, first = instructions[group[0]].operation, self._rows[group[0]]
            arguments = [next(parts) if len(rows) > 1 else values[rows[0], None] for rows in operands]
            if kind == "dot":
                spans = (map(int, instructions[place].numbers) for place in group)
                matrix = [self._theta[start::stride][: len(operands[0])] for start, stride in spans]
                arguments.insert(0, upload(matrix, values.device, values.dtype))
            function = _FUNCTIONS.get(kind) or getattr(torch, kind)
            calls.append(functools.partial(function, *arguments, out=values[first : first + len(group)]))
        return list(calls)

    def _operand_rows(self, group: list[Instruction]) -> list[list[int]]:
        """For each argument of the group's function."""
        operands = (
            [group[0].operands] if group[0].operation == "dot" else zip(*(x.operands for x in group), strict=True)
        )
        return [[self._rows[place] for place in each] for each in operands]


@functools.lru_cache(maxsize=16)
def _scheduled(program: tuple[Instruction, ...]) -> tuple[list[Instruction], list[list[list[int]]]]:
    """The instructions, and levels of groups of their places. A kind's turn comes when the longest chain needs it."""
    instructions = _in_few_kinds(program)
    done = {place for place, each in enumerate(instructions) if not each.operands}
    # What no store depends on gets no chain, and is left out.
    chains, levels = {place: 0 for place, each in enumerate(instructions) if each.operation == "store"}, []
    for place in reversed(range(len(instructions))):
        for each in instructions[place].operands if place in chains else ():
            chains[each] = max(chains.get(each, 0), chains[place] + 1)
    waiting = sorted(place for place, chain in chains.items() if chain and place not in done)
    while waiting:
        groups = defaultdict(list)
        for place in (place for place in waiting if done.issuperset(instructions[place].operands)):
            kind, operands, _ = instructions[place]
            groups[kind, operands if kind == "dot" else ()].append(place)
        longest = max(chains[place] for group in groups.values() for place in group)
        levels.append([group for group in groups.values() if any(chains[place] == longest for place in group)])
        done.update(*levels[-1])
        waiting = [place for place in waiting if place not in done]
    return instructions, levels


def _merged(kind: str, own: list[int], earlier: list[Instruction], fillers: list[float]) -> tuple[str, list[int]]:
    """One of `_ALIKE`. To shorten the chains, a sum takes in a product before it, and an upper bound a lower one."""
    for inner, other in (own, own[::-1]):
        before, operands, _ = earlier[inner]
        if (kind, before) == ("add", "addcmul") and operands[0] == fillers.index(0.0):
            return before, [other, *operands[1:]]
        if (kind, before) == ("minimum", "clamp") and operands[2] == fillers.index(math.inf):
            return before, [*operands[:2], other]
    kind, form = _ALIKE[kind]
    return kind, [own[each] if isinstance(each, int) else fillers.index(each) for each in form]


def _in_few_kinds(program: tuple[Instruction, ...]) -> list[Instruction]:
    """With no copies, and with those of `_ALIKE` rewritten."""
    fillers = [each for _, form in _ALIKE.values() for each in form if isinstance(each, float)]
    instructions, places = [Instruction("constant", (), (each,)) for each in fillers], list[int]()
    for kind, operands, numbers in program:
        own = [places[each] for each in operands]
        places.append(own[0] if kind == "copy" else len(instructions))
        if kind in _ALIKE:
            kind, own = _merged(kind, own, instructions, fillers)
        if kind != "copy":
            instructions.append(Instruction(kind, tuple(own), numbers))
    return instructions
