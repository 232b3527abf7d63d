"""The controller as two programs for the kernels, and the tables that the programs read and write."""

import functools
import math
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchlopt import _cuda_graph
from torchlopt.learned.helm import controller, network, observations, overfitting, schedule, step_size, weight_decay
from torchlopt.learned.helm.geometry import Geometry
from torchlopt.learned.helm.records import DEFAULT_SETTINGS, Controls, Settings, Shapes, Signals, Sums
from torchlopt.learned.helm.tracing import Instruction, Trace, Weights
from torchlopt.learned.kernels.interface import Binding, own_count, own_entry
from torchlopt.learned.kernels.tensor_table import upload

# A job is one tensor of one particle. It has a row in each of these, and from "count" on that is its particle's.
TABLES = (
    *("sums", "controls", "descent", "signals", "observed", "shapes", "settings", "turn"),
    *("count", *schedule.Schedule._fields),
)
_INTEGERS = "count", "num_steps", "begin", "end"
# The sums are padded to a power of 2.
SUMS_ROW = 8


class Programs(NamedTuple):
    """`steer` changes no state, since the step may yet be refused. `after_step` writes the signals."""

    steer: tuple[Instruction, ...]
    after_step: tuple[Instruction, ...]


def programs_of(rule: Any) -> Programs | None:
    """The trace of the controller as it is now, even if it was changed in this process. None if it has none."""
    modules = controller, network, observations, overfitting, schedule, step_size, weight_decay
    values = (value for module in modules for value in vars(module).values())
    code = [getattr(value, "__code__", value) for value in values if callable(value) or isinstance(value, int | float)]
    return _trace(rule, tuple(code))


@functools.lru_cache(maxsize=16)
def _trace(rule: Any, code: tuple[Any, ...]) -> Programs | None:
    theta: dict[str, Any] = {}
    for name, shape in rule._shapes().items():
        theta[name] = Weights(sum(math.prod(each.shape) for each in theta.values()), shape)
    before, after = Trace(), Trace()

    def value(trace: Trace, table: str) -> Any:
        return trace.load(TABLES.index(table), 0, "load_integer" if table in _INTEGERS else "load")

    def row(trace: Trace, table: str, record: Any) -> Any:
        return record(*(trace.load(TABLES.index(table), column) for column in range(len(record._fields))))

    plan = schedule.Schedule(*(value(before, name) for name in schedule.Schedule._fields))
    try:
        measured = row(before, "signals", Signals), row(before, "sums", Sums)
        given = row(before, "shapes", Shapes), row(before, "settings", Settings)
        observed, controls = controller.steer(
            theta, *measured, *given, plan, value(before, "count"), value(before, "turn")
        )
        before.store(TABLES.index("observed"), observed)
        before.store(TABLES.index("controls"), controls)
        stepped = row(after, "observed", Signals), row(after, "controls", Controls), row(after, "shapes", Shapes)
        after.store(TABLES.index("signals"), controller.after_step(*stepped, value(after, "descent")))
    except (TypeError, AttributeError) as error:
        warnings.warn(
            f"Helm's kernels cannot run its controller, so the plain torch code runs, which is many times slower. "
            f"The cause: {error}. Write it with what torchlopt/learned/helm/tracing.py lists, or add to that.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    return Programs(tuple(before.instructions), tuple(after.instructions))


class Steering:
    """The tables of one binding.

    Attributes:
        sums, descent: The kernel fills them, before `steer` and before `after_step`.
        controls: What `steer` leaves for the kernel.
        addresses: For each job, those of its rows, in the order of `TABLES`.
        weights: Each particle's theta in one row.
        turns: On shards, the kernel fills it with the ages that time the factors. Otherwise the signals have them.
    """

    def __init__(self, binding: Binding, geometries: list[Geometry], signals: list[Tensor]) -> None:
        self._binding, self._geometries, self.count = binding, geometries, own_count(binding)
        programs, device, particles = programs_of(binding.rule), binding.device, self.count.numel()
        assert programs is not None
        self.programs, self.weights = programs, self._packed_weights()
        widths = SUMS_ROW, len(Controls._fields), 1, len(Signals._fields)
        self.sums, self.controls, self.descent, self._observed = (
            torch.zeros(particles * len(signals), width, dtype=torch.float32, device=device) for width in widths
        )
        self._shapes, self._sparse = shapes_table(geometries, (), device, torch.float32), set[int]()
        self.turns = self.descent.new_zeros(len(signals))
        self._settings, groups = settings_table(binding, torch.float32)
        numbers, tensors = torch.arange(particles, device="cpu")[:, None], torch.arange(len(signals), device="cpu")

        def rows(table: Tensor, which: Tensor) -> Tensor:
            return table.data_ptr() + which * table.stride(0) * table.element_size()

        own = {"sums": self.sums, "controls": self.controls, "descent": self.descent, "observed": self._observed}
        found = {name: rows(table, numbers * len(signals) + tensors) for name, table in own.items()}
        found["signals"] = upload(list(map(Tensor.data_ptr, signals)), tensors.device) + 4 * widths[-1] * numbers
        own_age = found["signals"] + 4 * Signals._fields.index("age")
        found["turn"] = own_age if binding.shards is None else rows(self.turns, tensors)
        found["shapes"] = rows(self._shapes, tensors)
        found["settings"] = rows(self._settings, upload(groups, tensors.device))
        if "settings" in binding.model:
            found["settings"] = rows(own_entry(binding.model, "settings", device).view(particles, -1), numbers)
        for name, entry in {"count": self.count, **schedule_entries(binding, torch.float32)}.items():
            found[name] = rows(entry.view(-1), numbers)
        addresses = torch.stack(torch.broadcast_tensors(*(found[name] for name in TABLES)), -1)
        self.addresses = _cuda_graph.to_device(addresses, device)

    def reload_theta(self) -> None:
        self.weights.copy_(self._packed_weights())

    def note_sparse(self, numbers: Collection[int]) -> None:
        """These tensors have a sparse gradient at this step."""
        if numbers != self._sparse:
            self._sparse = set(numbers)
            self._shapes.copy_(shapes_table(self._geometries, numbers, self._shapes.device, torch.float32))

    def _packed_weights(self) -> Tensor:
        binding = self._binding
        weights = [binding.theta[name].detach().flatten(binding.particle_axes) for name in binding.rule._shapes()]
        return torch.cat(weights, -1).to(binding.device, torch.float32)


def shapes_table(
    geometries: list[Geometry], sparse: Collection[int], device: torch.device, dtype: torch.dtype
) -> Tensor:
    """A row of `Shapes` for each tensor."""
    return upload([each.as_shapes(number in sparse) for number, each in enumerate(geometries)], device, dtype)


def settings_table(binding: Binding, dtype: torch.dtype) -> tuple[Tensor, list[int]]:
    """A table of `Settings` that follows the param groups, and each tensor's row in it."""
    if binding.settings is None:
        return upload([list(DEFAULT_SETTINGS.values())], binding.device, dtype), [0] * len(binding.params)
    return binding.settings.table, binding.step_sizes.rows


def schedule_entries(binding: Binding, dtype: torch.dtype) -> dict[str, Tensor]:
    """The model's state, as tensors that keep their addresses."""
    entries = {
        name: own_entry(binding.model, name, binding.device, torch.int64 if name in _INTEGERS else dtype)
        for name in schedule.Schedule._fields
    }
    if any(entry.shape != binding.count.shape for entry in entries.values()):
        raise ValueError("The state's count and its schedule differ in their number of particles.")
    return entries
