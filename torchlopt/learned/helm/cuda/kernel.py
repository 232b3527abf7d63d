"""All tensors and particles in a number of launches that does not grow with them."""

import sys
from typing import Any, cast

import torch
from torch import Tensor

from torchlopt import _cuda_graph
from torchlopt._distributed import ALONE
from torchlopt.learned.helm.cuda import factors, samples, strips, tiles
from torchlopt.learned.helm.cuda.controller import triton_program
from torchlopt.learned.helm.cuda.tables import TRACES_ROW, Tables, form_of, strides_of
from torchlopt.learned.helm.factors import Timetable
from torchlopt.learned.helm.geometry import BLOCK, Kind, geometry_of_state
from torchlopt.learned.helm.pieces import Pieces
from torchlopt.learned.helm.records import Controls
from torchlopt.learned.helm.shards import own_shards
from torchlopt.learned.helm.steering import SUMS_ROW, Steering, programs_of
from torchlopt.learned.helm.whitening import STRETCHES
from torchlopt.learned.kernels import cards, tensor_table
from torchlopt.learned.kernels.interface import Binding, Kernel, Phases, Sample
from torchlopt.learned.kernels.tensor_table import Addresses, Tasks

# Of 128 x 128, which is 25 MB. A root takes three and a tile one.
_SCRATCH_BLOCKS = 384
# A tall matrix is mostly a table, whose tiles are never whitened. So these get a share of the model's size, or a few.
_TALL_SHARE, _LEAST_TALL_BLOCKS = 1 / 12, 64


class TritonHelm(Kernel):
    """It steps whole tensors and FSDP2's shards."""

    takes_rows = True

    @classmethod
    def supports(cls, binding: Binding) -> bool:
        card = cards.card_of(binding.device)
        # Other cards have no TF32 products.
        if card and not (cards.is_nvidia(card, since=80) or card == "gfx942"):
            return False
        return (binding.shards is not None or super().supports(binding)) and programs_of(binding.rule) is not None

    @classmethod
    def steps_in_place(cls, binding: Binding, param: Tensor) -> bool:
        if binding.particle_axes or binding.shards is not None:
            return False
        state = next(state for each, state in zip(binding.params, binding.states, strict=True) if each is param)
        geometry = geometry_of_state(param, state)
        return geometry.matrices == 1 and geometry.kind is not Kind.VECTOR and bool(strides_of(param, geometry.rows))

    @classmethod
    def shrink(cls, binding: Binding, whole: Sample, state: dict[str, Tensor]) -> list[Sample]:
        param = torch.empty((*binding.count.shape, *whole.shape), device="meta")
        geometry = geometry_of_state(param, state, binding.particle_axes)
        found = samples.shrink(whole, geometry, binding.shards is not None)
        # The gradient of a block that straddles two shards is exchanged in float32.
        return found + [each._replace(grad_dtype=torch.float32) for each in found if binding.shards is not None]

    def __init__(self, binding: Binding, params: list[Tensor], grads: list[Tensor]) -> None:
        super().__init__(binding, params, grads)
        device, self._shards = binding.device, own_shards(binding)
        geometries = [shard.geometry for shard in self._shards]
        self._steering = Steering(binding, geometries, [shard.signals for shard in self._shards])
        self._steer, self._after_step = map(triton_program, ("steer", "after_step"), self._steering.programs)
        self._pieces = Pieces(self._shards, binding.shards or ALONE, sys.maxsize)
        self._forms = list(map(form_of, params, grads, geometries))
        self._shared_moments = [shard.state["right"][0] for shard in self._shards if shard.is_shared]
        # Ranks must know on the host whether to add up the factors. One process leaves that to the programs.
        self._timetable = Timetable([shard.signals for shard in self._shards], device) if binding.shards else None
        self._addresses = Addresses(len(params), device)
        # For each tensor, the address of the rows that its sparse gradient lists, and their number.
        self._listings = torch.zeros(2 * len(params), dtype=torch.int64, device=device)
        self._stretches = tensor_table.upload(STRETCHES, device, torch.float32)
        self._always = torch.ones((), dtype=torch.bool, device=device)
        processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else None
        self._processors = processors or _SCRATCH_BLOCKS
        share = int(_TALL_SHARE * sum(param.numel() for param in params)) // BLOCK**2
        self._tall_blocks = max(share, _LEAST_TALL_BLOCKS)
        # With no more registers, two programs share a processor. On other cards they would spill.
        self._tile_options = {"num_stages": 1} | ({"maxnreg": 128} if cards.card_of(device) == "sm_90" else {})
        self._plan_for(set())

    def reload_theta(self) -> None:
        self._steering.reload_theta()

    def phases(self, params: list[Tensor], grads: list[Tensor], loss: Tensor | None) -> Phases:
        self._locate(params, grads)
        self._pieces.receive(params, grads)
        steering, tables, located = self._steering, self._tables, (self._tables.slabs, self._addresses.table)
        self._launch(strips.measure, *located, self._listings, self._partials)
        yield [self._add_up("strip", self._partials, steering.sums)]

        if self._timetable is not None:
            steering.turns.copy_(self._timetable.ages())
        self._run(self._steer, self._always)
        guard, is_finite = self.binding.guard, steering.controls[:, Controls._fields.index("is_finite")]
        # A guard has one particle, all of whose tensors are told the same.
        taken = self._always if guard is None else cast(Tensor, guard.allows(is_finite[0] > 0, loss))
        steered = steering.controls, taken
        if self._timetable is None or any(self._timetable.due(Controls(*steering.controls.unbind(1)))[0]):
            yield from self._advance_factors(located, steered)
        moving = *located, *steered, self.binding.step_sizes.table, steering.count, self._partial_descents.zero_()
        for constants, tasks in tables.launches["move_tiles"]:
            programs, options = self._tile_programs(constants, tasks), _with_warps(constants) | self._tile_options
            tensor_table.launch(tiles.move_tiles, programs, *tasks, *moving, tables.factors, self._work, **options)
        self._launch(strips.move_tables, *moving, self._listings)
        self._launch(strips.move_vectors, *moving)
        self._pieces.keep()
        yield [self._add_up("descent", self._partial_descents, steering.descent)]

        self._run(self._after_step, taken)
        steering.count.add_(taken)
        if self._timetable is not None:
            self._timetable.advance()

    def _advance_factors(self, located: tuple[Tensor, Tensor], steered: tuple[Tensor, Tensor]) -> Phases:
        tables = self._tables
        self._launch(factors.sum_grams, *located, *steered, tables.factors, self._work, num_stages=2)
        self._launch(factors.join_grams, tables.factors, *steered, self._work)
        shared_traces = [self._traces[: tables.shared_matrices].zero_()] if tables.shared_matrices else []
        tensor_table.launch(factors.sum_traces, len(tables.factors), tables.factors, *steered, self._traces)
        yield [*shared_traces, *self._shared_moments]

        for constants, tasks in tables.launches["refresh_roots"]:
            arguments = *tasks, tables.factors, *steered, self._traces, self._stretches, self._work
            programs = min(tasks.programs, _at_once(constants, min(self._processors, _SCRATCH_BLOCKS // 3)))
            tensor_table.launch(factors.refresh_roots, programs, *arguments, **_with_warps(constants), num_stages=1)

    def _plan_for(self, listed: set[int]) -> None:
        tables = self._tables = Tables(self.binding, self._shards, self._pieces.all, self._forms, listed)
        self._listed, self._traces = listed, self._scratch(tables.matrices or 1, TRACES_ROW)
        self._partials = self._scratch(tables.slots["strip"][1] or 1, SUMS_ROW)
        self._partial_descents = self._scratch(tables.slots["descent"][1] or 1, 1)
        roots = [each["BLOCK"] ** 2 * tasks.programs for each, tasks in tables.launches["refresh_roots"]]
        moved = [each["BLOCK"] ** 2 * self._tile_programs(each, tasks) for each, tasks in tables.launches["move_tiles"]]
        # The sums of products, the roots and the tiles take turns in it.
        in_blocks = min(max([1, *moved, *(3 * each for each in roots)]), _SCRATCH_BLOCKS * BLOCK**2)
        self._work = self._scratch(max(tables.partial_floats, in_blocks), 1)

    def _tile_programs(self, constants: dict[str, Any], tasks: Tasks) -> int:
        blocks = min(2 * self._processors, _SCRATCH_BLOCKS)
        blocks = min(blocks, self._tall_blocks) if constants["TALL"] else blocks
        return min(tasks.programs, _at_once(constants, blocks))

    def _locate(self, params: list[Tensor], grads: list[Tensor]) -> None:
        if self.rows.keys() != self._listed:
            self._plan_for(set(self.rows))
            self._steering.note_sparse(self.rows.keys())
        grads, listings = list(grads), [0] * len(self._listings)
        for number, (indices, grads[number]) in self.rows.items():
            listings[2 * number : 2 * number + 2] = indices.data_ptr(), len(indices)
        self._addresses.update(params, grads)
        if self.rows:
            _cuda_graph.write_(self._listings, listings)

    def _run(self, program: Any, is_wanted: Tensor) -> None:
        steering = self._steering
        arguments = steering.addresses, len(self._shards), steering.weights, steering.weights.shape[-1], is_wanted
        tensor_table.launch(program, steering.count.numel(), *arguments)

    def _launch(self, program: Any, *arguments: Any, **options: Any) -> None:
        for constants, tasks in self._tables.launches[program.fn.__name__]:
            tensor_table.launch(program, tasks.programs, tasks.table, *arguments, **_with_warps(constants), **options)

    def _add_up(self, slots: str, partials: Tensor, totals: Tensor) -> Tensor:
        bounds = self._tables.slots[slots][0]
        tensor_table.launch(strips.add_up, len(totals), partials, bounds, totals, COLUMNS=totals.shape[1])
        return totals

    def _scratch(self, count: int, width: int) -> Tensor:
        return torch.zeros(count, width, dtype=torch.float32, device=self.binding.device)


def _at_once(constants: dict[str, Any], large_blocks: int) -> int:
    """The programs that take as much scratch as these many on large blocks."""
    return large_blocks * (BLOCK // constants["BLOCK"]) ** 2


def _with_warps(constants: dict[str, Any]) -> dict[str, Any]:
    """A thread holds 16 elements of a strip, and 64 of a large tile."""
    return constants | {"num_warps": 8 if constants.get("BLOCK", BLOCK) == BLOCK else 2}
