"""Turning the controller's torch code into a list of simple instructions, which the C++ and Triton kernels run.

The code is run once on `Symbol`s in place of tensors. It may use arithmetic, comparisons, the functions of
`_DERIVED`, `sum`, `mean` and `amax` over the model's tensors, and products with the network's weights.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

# csrc/program.h numbers them in this order.
OPERATIONS = (
    *("constant", "weight", "load", "load_integer", "store", "copy", "dot", "sum", "amax", "where"),
    *("add", "sub", "mul", "div", "fmod", "maximum", "minimum", "lt", "le", "eq", "abs", "sqrt", "exp", "log", "tanh"),
)


class Instruction(NamedTuple):
    """It gives one float for each tensor of the model. True is 1, and false is 0.

    Attributes:
        operands: The places of earlier instructions. Those of a "dot" follow one another.
        numbers: A constant's value; the table and the column of a load or a store; the place of a weight; or for a
            "dot", the place of its first weight and the stride to the next.
    """

    operation: str
    operands: tuple[int, ...] = ()
    numbers: tuple[float, ...] = ()


class UntraceableError(TypeError):
    """The code did something that no instruction stands for."""


class Trace:
    """The instructions so far. None is recorded twice, but for copies."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._places: dict[Instruction, int] = {}

    def record(self, operation: str, operands: Iterable[int] = (), *numbers: float) -> int:
        instruction = Instruction(operation, tuple(operands), numbers)
        if operation == "copy" or instruction not in self._places:
            self._places[instruction] = len(self.instructions)
            self.instructions.append(instruction)
        return self._places[instruction]

    def load(self, table: int, column: int = 0, operation: str = "load") -> Any:
        return Symbol(self, [self.record(operation, (), table, column)])

    def store(self, table: int, row: Sequence[Any]) -> None:
        for column, value in enumerate(row):
            self.record("store", self.places_of(value), table, column)

    def places_of(self, value: Any) -> list[int]:
        if isinstance(value, Symbol):
            return value.places
        if isinstance(value, Weights) and len(value.shape) == 1:
            return [self.record("weight", (), value.first + place) for place in range(value.shape[0])]
        if isinstance(value, int | float):
            return [self.record("constant", (), float(value))]
        raise UntraceableError(f"a {type(value).__name__} as an operand")

    def apply(self, operation: str, *values: Any) -> "Symbol":
        """Entry by entry, where some of `values` are rows."""
        rows = list(map(self.places_of, values))
        width = max(map(len, rows))
        operands = zip(*(row * width if len(row) == 1 else row for row in rows), strict=True)
        return Symbol(self, [self.record(operation, each) for each in operands])


class Weights(NamedTuple):
    """An entry of theta, by its place among all the weights."""

    first: int
    shape: tuple[int, ...]


class Symbol:
    """Stands for a tensor with an entry for each tensor of the model, or with a row for each."""

    dtype = torch.float32

    def __init__(self, trace: Trace, places: list[int]) -> None:
        self.trace, self.places = trace, places

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(function.__name__, *args, **kwargs or {})

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(_call, name, self)

    def __bool__(self) -> bool:
        raise UntraceableError("a branch on a tensor's value")

    def __matmul__(self, matrix: Weights) -> "Symbol":
        row, outputs = [self.trace.record("copy", [place]) for place in self.places], matrix.shape[1]
        return Symbol(self.trace, [self.trace.record("dot", row, matrix.first + k, outputs) for k in range(outputs)])


def _call(name: str, *args: Any, **kwargs: Any) -> Any:
    if name in _DERIVED:
        return _DERIVED[name](*args, **kwargs)
    is_whole = name not in ("sum", "amax") or (len(args) == 1 and len(args[0].places) == 1)
    if name not in OPERATIONS[OPERATIONS.index("sum") :] or kwargs or not is_whole:
        raise UntraceableError(f"this use of {name}")
    return next(each for each in args if isinstance(each, Symbol)).trace.apply(name, *args)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


def _power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, int) and exponent > 0:
        return math.prod([x] * exponent)
    return (exponent * x.log()).exp()


def _remainder(x: Any, divisor: Any) -> Any:
    rest = x.fmod(divisor)
    return torch.where(rest * divisor < 0, rest + divisor, rest)


def _to(x: Any, dtype: torch.dtype) -> Any:
    if dtype is not Symbol.dtype:
        raise UntraceableError(f"a conversion to {dtype}")
    return x


_DERIVED: dict[str, Callable[..., Any]] = {
    "clamp": _clamp,
    "clamp_min": lambda x, bound: x.maximum(bound),
    "clamp_max": lambda x, bound: x.minimum(bound),
    "relu": lambda x: x.maximum(0),
    "sign": lambda x: torch.where(x < 0, -1, x > 0),
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "log1p": lambda x: (1 + x).log(),
    "pow": _power,
    "sigmoid": lambda x: 1 / (1 + (-x).minimum(80).exp()),
    "lerp": lambda start, end, weight: torch.where(weight == 1, end, start + weight * (end - start)),
    "mean": lambda x: x.sum() / x.trace.apply("sum", 1),
    "to": _to,
    "expand_as": lambda x, other: x,
    "broadcast_tensors": lambda *row: row,
    "stack": lambda row, axis: Symbol(row[0].trace, [*itertools.chain(*(each.places for each in row))]),
    "unbind": lambda x, axis: tuple(Symbol(x.trace, [place]) for place in x.places),
}
_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_call, name) for name in ("add", "sub", "mul", "lt", "le", "eq")},
    **{f"r{name}": lambda x, y, name=name: _call(name, y, x) for name in ("add", "sub", "mul")},
    "truediv": lambda x, y: x.div(y),
    "rtruediv": lambda x, y: _call("div", y, x),
    "gt": lambda x, y: _call("lt", y, x),
    "ge": lambda x, y: _call("le", y, x),
    "ne": lambda x, y: ~(x == y),
    "and": lambda x, y: x * y,
    "or": lambda x, y: x.maximum(y),
    "invert": lambda x: 1 - x,
    "neg": lambda x: -1 * x,
    "mod": _remainder,
    "pow": _power,
}
for _name, _operator in _OPERATORS.items():
    setattr(Symbol, f"__{_name}__", functools.partialmethod(_operator))
