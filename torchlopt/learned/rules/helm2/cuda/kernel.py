"""All tensors and particles in a number of launches that does not grow with them."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from torchlopt import _cuda_graph
from torchlopt._distributed import ALONE
from torchlopt.learned.kernels import tensor_table
from torchlopt.learned.kernels.interface import Binding, Kernel, Phases, own_count
from torchlopt.learned.kernels.tensor_table import Addresses
from torchlopt.learned.rules.helm.controller import packed_weights
from torchlopt.learned.rules.helm.cuda.elements import add_up
from torchlopt.learned.rules.helm.cuda.tables import strides_of
from torchlopt.learned.rules.helm.whitening import STRETCHES
from torchlopt.learned.rules.helm2.cpu import schedule_entries
from torchlopt.learned.rules.helm2.cuda import controller, factors, rows, strips, tiles
from torchlopt.learned.rules.helm2.cuda.tables import TRACES_ROW, Tables, form_of, is_shared
from torchlopt.learned.rules.helm2.geometry import BLOCK, Kind, checked_geometry
from torchlopt.learned.rules.helm2.pieces import Pieces
from torchlopt.learned.rules.helm2.shards import own_shards

# About one for each processor of a large GPU. They need 25 MB of scratch.
_MOST_ROOTS_AT_ONCE = 128


class TritonHelm2(Kernel):
    """It serves whole tensors and FSDP2's shards."""

    takes_rows = True

    @classmethod
    def serves(cls, binding: Binding) -> bool:
        return binding.shards is not None or super().serves(binding)

    @classmethod
    def steps_in_place(cls, binding: Binding, param: Tensor) -> bool:
        if binding.particle_axes or binding.shards is not None:
            return False
        state = next(state for each, state in zip(binding.params, binding.states, strict=True) if each is param)
        geometry = checked_geometry(param, state)
        return geometry.matrices == 1 and geometry.kind is not Kind.VECTOR and bool(strides_of(param, geometry.rows))

    def __init__(self, binding: Binding, params: list[Tensor], grads: list[Tensor]) -> None:
        super().__init__(binding, params, grads)
        device, self._count = binding.device, own_count(binding)
        self._schedule, self._shards = schedule_entries(binding), own_shards(binding)
        self._weights = packed_weights(binding.theta, binding.particle_axes, device)
        self._pieces = Pieces(self._shards, binding.shards or ALONE, sys.maxsize)
        self._forms = list(map(form_of, params, grads, (shard.geometry for shard in self._shards)))
        self._shared_moments = [shard.state["right"][0] for shard in self._shards if is_shared(shard)]
        self._addresses = Addresses(len(params), device)
        # For each tensor, the address of the rows that its sparse gradient lists, and their number.
        self._listings = torch.zeros(2 * len(params), dtype=torch.int64, device=device)
        jobs = self._count.numel() * len(params)
        self._sums, self._slopes = self._scratch(jobs, rows.SUMS_ROW), self._scratch(jobs, 1)
        self._observed = self._scratch(jobs, controller.OBSERVED_ROW)
        self._controls = self._scratch(jobs, rows.CONTROLS_ROW)
        self._models = self._scratch(self._count.numel(), controller.MODEL_ROW)
        self._finite = torch.zeros(self._count.shape, dtype=torch.bool, device=device)
        self._stretches = tensor_table.upload(STRETCHES, device, torch.float32)
        self._always = torch.ones((), dtype=torch.bool, device=device)
        self._plan_for(set())

    def reload_theta(self) -> None:
        self._weights.copy_(packed_weights(self.binding.theta, self.binding.particle_axes, self._weights.device))

    def phases(self, params: list[Tensor], grads: list[Tensor], loss: Tensor | None) -> Phases:
        self._locate(params, grads)
        self._pieces.receive(params, grads)
        tables, located = self._tables, (self._tables.slabs, self._addresses.table)
        self._launch(strips.measure, *located, self._listings, self._partials)
        yield [self._add_up("strip", self._partials, self._sums)]

        steered = self._controls, self._steer(loss)
        self._launch(factors.sum_grams, *located, *steered, tables.factors, self._work, num_stages=2)
        self._launch(factors.join_grams, tables.factors, *steered, self._work)
        shared_traces = [self._traces[: tables.shared_matrices].zero_()] if tables.shared_matrices else []
        tensor_table.launch(factors.sum_traces, len(tables.factors), tables.factors, *steered, self._traces)
        yield [*shared_traces, *self._shared_moments]

        for constants, tasks in tables.launches["refresh_roots"]:
            arguments = *tasks, tables.factors, *steered, self._traces, self._stretches, self._work
            programs = min(tasks.programs, _MOST_ROOTS_AT_ONCE * (BLOCK // constants["BLOCK"]) ** 2)
            tensor_table.launch(factors.refresh_roots, programs, *arguments, **_with_warps(constants), num_stages=1)
        moving = *located, *steered, self.binding.step_sizes.table, self._count, self._partial_slopes.zero_()
        self._launch(tiles.move_tiles, *moving, tables.factors, num_stages=1)
        self._launch(strips.move_tables, *moving, self._listings)
        self._launch(strips.move_vectors, *moving)
        self._pieces.keep()
        yield [self._add_up("slope", self._partial_slopes, self._slopes)]

        remembered = self._observed, self._controls, self._slopes, steered[1]
        self._for_tensors(controller.remember, controller.TENSORS_AT_ONCE, *remembered)
        self._count.add_(steered[1])

    def _plan_for(self, listed: set[int]) -> None:
        tables = self._tables = Tables(self.binding, self._shards, self._pieces.all, self._forms, listed)
        self._listed, self._traces = listed, self._scratch(tables.matrices or 1, TRACES_ROW)
        self._partials = self._scratch(tables.slots["strip"][1] or 1, rows.SUMS_ROW)
        self._partial_slopes = self._scratch(tables.slots["slope"][1] or 1, 1)
        roots = [each["BLOCK"] ** 2 * tasks.programs for each, tasks in tables.launches["refresh_roots"]]
        # The sums of products are done with before the roots begin.
        for_roots = 3 * min(max(roots, default=1), _MOST_ROOTS_AT_ONCE * BLOCK**2)
        self._work = self._scratch(max(tables.partial_floats, for_roots), 1)

    def _locate(self, params: list[Tensor], grads: list[Tensor]) -> None:
        if self.rows.keys() != self._listed:
            self._plan_for(set(self.rows))
        grads, listings = list(grads), [0] * len(self._listings)
        for number, (indices, grads[number]) in self.rows.items():
            listings[2 * number : 2 * number + 2] = indices.data_ptr(), len(indices)
        self._addresses.update(params, grads)
        if self.rows:
            _cuda_graph.write_(self._listings, listings)

    def _steer(self, loss: Tensor | None) -> Tensor:
        """Fill the controls, and return whether the step is taken."""
        guard, hidden_size = self.binding.guard, self.binding.rule.hidden_size
        seen = self._observed, self._models, self._controls
        self._for_tensors(controller.observe, len(self._shards), self._sums, *seen, self._finite)
        arguments = *seen, self._count, *self._schedule, self._weights, self._weights.shape[-1], hidden_size
        self._for_tensors(
            controller.steer, controller.STEERED_AT_ONCE, *arguments, HIDDEN=1 << (hidden_size - 1).bit_length()
        )
        if guard is None:
            return self._always
        return torch.as_tensor(guard.allows(self._finite.all() if self._finite.ndim else self._finite, loss))

    def _launch(self, program: Any, *arguments: Any, **options: Any) -> None:
        for constants, tasks in self._tables.launches[program.fn.__name__]:
            tensor_table.launch(program, tasks.programs, tasks.table, *arguments, **_with_warps(constants), **options)

    def _for_tensors(self, program: Any, at_once: Any, *arguments: Any, **constants: Any) -> None:
        programs = self._count.numel() * math.ceil(len(self._shards) / int(at_once))
        tensor_table.launch(program, programs, self._tables.tensors, len(self._shards), *arguments, **constants)

    def _add_up(self, slots: str, partials: Tensor, totals: Tensor) -> Tensor:
        bounds, count = self._tables.slots[slots]
        tensor_table.launch(add_up, len(totals), partials, count, bounds, len(totals), totals, COLUMNS=totals.shape[1])
        return totals

    def _scratch(self, count: int, width: Any) -> Tensor:
        return torch.zeros(count, int(width), dtype=torch.float32, device=self.binding.device)


def _with_warps(constants: dict[str, Any]) -> dict[str, Any]:
    """A thread holds 16 elements of a strip, and 64 of a large tile."""
    return constants | {"num_warps": 8 if constants.get("BLOCK", BLOCK) == BLOCK else 2}
