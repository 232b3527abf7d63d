"""The plain path: torch operations over batches of bounded size. It steps any dtype on any devices, and shards.

On a device, a refused step runs like any other, under controls that change nothing, so that the host need not know.
"""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from torchlopt import _cuda_graph
from torchlopt._distributed import ALONE
from torchlopt._precision import full_precision_products, widen
from torchlopt.learned.helm import controller, momentum, tiles
from torchlopt.learned.helm.batched_program import BatchedProgram
from torchlopt.learned.helm.batches import Batch, Item, batches_of
from torchlopt.learned.helm.factors import MOMENTS, Roots, Timetable, due_batches
from torchlopt.learned.helm.geometry import Kind
from torchlopt.learned.helm.operands import BatchOperands, Form, Step
from torchlopt.learned.helm.pieces import Piece, Pieces, scratch_per_row
from torchlopt.learned.helm.records import Controls, Settings, Shapes, Signals, Sums
from torchlopt.learned.helm.schedule import Schedule
from torchlopt.learned.helm.shards import own_shards
from torchlopt.learned.helm.steering import TABLES, programs_of, schedule_entries, settings_table, shapes_table
from torchlopt.learned.kernels.interface import Binding, Kernel, Phases, own_count
from torchlopt.learned.kernels.tensor_table import upload

# The arrays of a batch's size that exist at once: in a step, in one that rounds to a narrow dtype, and for the roots.
_COPIES, _COPIES_WHEN_ROUNDING, _COPIES_FOR_ROOTS = 4.36, 7.5, 8
# Below the least, launches would cost more than the work.
_LEAST_ELEMENTS, _MOST_ELEMENTS = 2**15, 2**25
# Then they stay in a processor's caches.
_MOST_ELEMENTS_ON_A_CPU = 2**19
_IDLE = [float(name == "damping") for name in Controls._fields]


class TorchHelm(Kernel):
    """It steps one optimizer, with no particle axes."""

    takes_rows = True

    @classmethod
    def supports(cls, binding: Binding) -> bool:
        return binding.shards is not None or super().supports(binding)

    def __init__(self, binding: Binding, params: list[Tensor], grads: list[Tensor]) -> None:
        super().__init__(binding, params, grads)
        device, self._ranks, self._dtypes = binding.device, binding.shards or ALONE, [each.dtype for each in params]
        self._dtype = dtype = torch.float64 if torch.float64 in self._dtypes else torch.float32
        self._plan = Schedule(**schedule_entries(binding, dtype))
        self._theta = {name: _cuda_graph.to_device(value, device, dtype) for name, value in binding.theta.items()}
        self._count, self._shards = own_count(binding), own_shards(binding)
        model = sum(param.nbytes for param in params) / dtype.itemsize
        limit = _MOST_ELEMENTS_ON_A_CPU if device.type == "cpu" else _MOST_ELEMENTS
        self._packs = any(shard.geometry.packing.momentum_dtype for shard in self._shards)
        copies = _COPIES_WHEN_ROUNDING if self._packs or min(each.itemsize for each in self._dtypes) <= 2 else _COPIES
        self._most, most = (min(max(int(model / each), _LEAST_ELEMENTS), limit) for each in (copies, _COPIES_FOR_ROOTS))
        self._pieces = Pieces(self._shards, self._ranks, self._most)
        self._roots, self._idle = Roots(self._shards, self._pieces.all, most, device), upload(_IDLE, device, dtype)
        self._signals = [shard.signals for shard in self._shards]
        self._timetable, self._groups = Timetable(self._signals, device), upload(binding.step_sizes.rows, device)
        self._settings, rows = settings_table(binding, dtype)
        self._settings_rows = upload(rows, device)
        self._plan_for(set())
        programs, theta = programs_of(binding.rule), [binding.theta[name].flatten() for name in binding.rule._shapes()]
        self._program = programs and BatchedProgram(programs.steer, torch.cat(theta).tolist(), self._zeros())

    def phases(self, params: list[Tensor], grads: list[Tensor], loss: Tensor | None) -> Phases:
        if self.rows.keys() != self._sparse:
            self._plan_for(set(self.rows))
        tensors = {
            name: [each.view(shard.shape) for each, shard in zip(own, self._shards, strict=True)]
            for name, own in (("param", params), ("grad", grads))
        }
        self._pieces.receive(tensors["param"], tensors["grad"])
        batches = [*self._batches, *self._listed_batches(tensors["param"])]
        seed = momentum.seed_of(self._count) if self._packs else self._count
        step, sums = Step(self._shards, self._ranks.rank, tensors, self._count, seed), self._zeros(len(Sums._fields))
        for batch in batches:
            operands = BatchOperands(batch, step)
            batch.add_to_(sums, tiles.sums_before(operands, operands.own))
        yield [sums]

        before, shapes = torch.stack([each.to(sums) for each in self._signals]), Shapes(*self._shapes.unbind(1))
        guard = self.binding.guard
        with full_precision_products(sums.device):
            observed, table = self._steer(before, sums).tensor_split([len(Signals._fields)], 1)
            signals, controls = Signals(*observed.unbind(1)), Controls(*table.unbind(1))
            # With None, the step is known to be taken.
            taken = None if guard is None else cast(Tensor, guard.allows(controls.is_finite[0] > 0, loss))
            if taken is not None and _cuda_graph.may_read(taken.device):
                if not taken:
                    return
                taken = None
            table, step = _if_taken(taken, table, self._idle), step._replace(taken=taken)
            yield from self._advance_factors(step, table)
            descents = self._move(batches, step, table)
        self._pieces.keep()
        yield [descents]

        after = torch.stack(controller.after_step(signals, controls, shapes, descents), 1)
        torch._foreach_copy_(self._signals, _if_taken(taken, after, before).unbind())
        self._count.add_(1 if taken is None else taken)
        self._timetable.advance()

    def _steer(self, signals: Tensor, sums: Tensor) -> Tensor:
        """Each tensor's new signals and its controls, in one row."""
        old, settings = Signals(*signals.unbind(1)), self._settings[self._settings_rows].to(sums)
        turn = self._timetable.ages().to(sums)
        if self._program is None:
            given = Sums(*sums.unbind(1)), Shapes(*self._shapes.unbind(1)), Settings(*settings.unbind(1))
            observed, controls = controller.steer(self._theta, old, *given, self._plan, self._count, turn)
            return torch.stack([*observed, *controls], 1)
        tables = {"signals": signals, "sums": sums, "shapes": self._shapes, "settings": settings, "turn": turn[:, None]}
        tables |= {
            name: each.to(sums).view(1, 1) for name, each in (("count", self._count), *self._plan._asdict().items())
        }
        return self._program({TABLES.index(name): table for name, table in tables.items()})

    def _plan_for(self, sparse: set[int]) -> None:
        device, self._sparse = self.binding.device, sparse
        self._shapes = shapes_table([shard.geometry for shard in self._shards], sparse, device, self._dtype)
        items, seen = [], set(sparse)
        for piece in (piece for piece in self._pieces.all if piece.tensor not in sparse):
            geometry, (matrices, rows, _) = self._shards[piece.tensor].geometry, piece.state["trace"].shape
            own = piece.in_block[self._ranks.rank] if piece.in_block else slice(0, rows)
            form = Form(
                geometry, self._dtypes[piece.tensor], (own.start, own.stop), piece.counts, piece.tensor not in seen
            )
            right = piece.state["right"][MOMENTS].numel() if "right" in piece.state else 0
            size = max(matrices * rows * scratch_per_row(geometry), 3 * right)
            items.append((Item(piece.tensor, piece.state, 0, form, piece), size))
            seen.add(piece.tensor)
        self._batches = batches_of(items, self._most, device)

    def _listed_batches(self, params: list[Tensor]) -> Iterator[Batch]:
        """Of copies of the rows that have a sparse gradient."""
        for number, (indices, values) in self.rows.items():
            shard, where = self._shards[number], (slice(0, 1), indices)
            state = {name: shard.state[name][where] for name in ("trace", "row_squares")} | {
                "grad": widen(values[None])
            }
            form = Form(shard.geometry._replace(kind=Kind.TABLE), params[number].dtype, (0, len(indices)), True, True)
            yield Batch([Item(number, state, 0, form, Piece(number, where, state))], self.binding.device)

    def _zeros(self, *columns: int) -> Tensor:
        return self._shapes.new_zeros(len(self._shards), *columns)

    def _advance_factors(self, step: Step, table: Tensor) -> Phases:
        controls = Controls(*table.unbind(1))
        takes_in, refreshes = self._timetable.due(controls)
        if not any(takes_in):
            return
        shared = [self._shards[number].state["right"][MOMENTS] for number in self._roots.shared if takes_in[number]]
        # The ranks add up a shared factor itself, so only one of them may keep its past.
        if shared and self._ranks.rank:
            torch._foreach_zero_(shared)
        for batch in due_batches(self._batches, takes_in):
            if batch.form.geometry.kind >= Kind.TALL:
                _take_in(BatchOperands(batch, step), Controls(*batch.columns(table)))
        traces = self._roots.traces(refreshes, table)
        if shared:
            yield [traces[: len(self._roots.shared)], *shared]
        self._roots.renew(refreshes, traces, controls)

    def _move(self, batches: list[Batch], step: Step, table: Tensor) -> Tensor:
        lr = self.binding.step_sizes.table[self._groups, :1].to(table)
        descents, table = self._zeros(), torch.cat([table, lr * Controls(*table.unbind(1)).step[:, None]], 1)
        cells = [] if self.binding.settings is None else self.binding.settings.on_host()
        given = {name: set(cells[place :: len(Settings._fields)]) for place, name in enumerate(Settings._fields)}
        has_plain_decay = any(given["weight_decay"] | given["shrinkage"]) or not given["epochs"] <= {0, 1}
        for batch in batches:
            operands, (*columns, rate) = BatchOperands(batch, step), batch.columns(table)
            direction, products = tiles.compute_direction(operands, controls := Controls(*columns))
            batch.add_to_(descents, products[:, operands.own].sum((1, 2)))
            del products
            param = operands.read("param")
            direction = tiles.add_own_decay(operands, direction, param, controls)
            if has_plain_decay:
                direction.addcmul_(controls.decay, tiles.moderate(param))
            operands.write_params(param.addcmul_(rate, direction, value=-1))
            del direction, param
        return descents


def _take_in(operands: BatchOperands, controls: Controls) -> None:
    batch, rate = operands.batch, controls.factors_rate
    for name, gram in tiles.grams(operands, controls).items():
        moments, is_right = batch.read(name, MOMENTS), name == "right"
        gram = gram if batch.form.counts or not is_right else gram.zero_()
        decays = batch.form.is_first or not is_right
        batch.write(name, moments.lerp_(gram, rate) if decays else moments.addcmul_(gram, rate), MOMENTS)


def _if_taken(taken: Tensor | None, new: Tensor, old: Tensor) -> Tensor:
    return new if taken is None else torch.where(taken, new, old)
