"""`Curvature`: all blocks of a model, as one block-diagonal matrix. It changes no state that it is given."""

import math
import warnings
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from torchlopt._distributed import Ranks
from torchlopt._precision import working_dtype
from torchlopt.kfac.blocks import EKFAC
from torchlopt.kfac.blocks.base import BlockState, Tensors
from torchlopt.kfac.capture.layers import Slot, Use, by_parameter, sort_into_layers, without_skipped
from torchlopt.kfac.curvature.averages import YOUNG_WEIGHT, next_averages, shrinkage
from torchlopt.kfac.curvature.inversion import decompose
from torchlopt.kfac.curvature.sums import Sums
from torchlopt.kfac.settings import Settings
from torchlopt.optim.state import Entries


class Curvature:
    """Sorts `params` into blocks by their `uses`. `names` are the parameters' names in messages, by key.

    Attributes:
        layout: The first state, on the meta device.
    """

    def __init__(
        self, params: Mapping[str, Tensor], names: Mapping[str, str], uses: Iterable[Use], settings: Settings
    ) -> None:
        self._names, self._has_velocity = names, settings._has_velocity
        self._forms = {key: _zeros(param, torch.device("meta")) for key, param in params.items()}
        uses = without_skipped(uses, settings.patterns_to_skip, names)
        layers = sort_into_layers(params, (use for use in uses if use.by_hand or not settings.register_only_generic))
        options = settings.max_factor_size, settings.use_exact_inverses
        self.blocks = [settings._block_class(each.tag)(each, self._label(each.lead), *options) for each in layers]
        self._entry_names = [
            {name: block.layer.lead.prefix + name for name in block.init(torch.float32, torch.device("meta"))}
            for block in self.blocks
        ]
        self.layout = self.init(params, torch.device("meta"))

    def init(self, params: Mapping[str, Tensor], device: torch.device | None = None) -> dict[str, Entries]:
        """The first state of each parameter: any velocity, and the blocks that it leads."""
        own = {key: {"velocity": _zeros(param, device)} if self._has_velocity else {} for key, param in params.items()}
        leads = ((block, params[block.layer.lead.key]) for block in self.blocks)
        return self.write(own, [block.init(working_dtype(lead), device or lead.device) for block, lead in leads])

    def read(self, own: Mapping[str, Entries]) -> list[BlockState]:
        """The state of each block, from that of each parameter."""
        return [
            {name: own[block.layer.lead.key][entry] for name, entry in names.items()}
            for block, names in zip(self.blocks, self._entry_names, strict=True)
        ]

    def write(self, own: Mapping[str, Entries], states: list[BlockState]) -> dict[str, Entries]:
        """Undo `read`."""
        written = {key: dict(entries) for key, entries in own.items()}
        for block, names, state in zip(self.blocks, self._entry_names, states, strict=True):
            written[block.layer.lead.key].update((entry, state[name]) for name, entry in names.items())
        return written

    def fold(self, states: list[BlockState], sums: Sums, decay: float, robust: bool) -> None:
        """Put new moving averages into `states`. `sums` is used up."""
        for index, found in sums.blocks.items():
            state = states[index]
            state.update(weight=decay * state["weight"] + 1, stale=True)
            for name, value in self.blocks[index].statistics(found).items():
                _average_in(state, name, value, state["weight"], robust)

    def refresh(
        self, states: list[BlockState], active: Collection[str], due: bool, damping: Mapping[str, float], ranks: Ranks
    ) -> None:
        """Put new inverses into `states`: if they are `due`, and for a block that has had none."""
        refreshes = {}
        for index, (block, state) in enumerate(zip(self.blocks, states, strict=True)):
            in_use = state["stale"] or any(slot.key in active for slot in block.layer.slots)
            if state["weight"] and (not state["ready"] or (due and in_use)):
                refreshes[index] = block.refresh(state, damping[block.layer.lead.key])
        results = iter(decompose([job for _, wanted in refreshes.values() for job in wanted], ranks))
        for index, (known, wanted) in refreshes.items():
            found = [next(results) for _ in wanted]
            if None in found:
                warnings.warn(
                    f"K-FAC could not invert {self.blocks[index].name}, and keeps its last inverse.", stacklevel=2
                )
                continue
            for job, tensors in zip(wanted, found, strict=True):
                known.update(zip(job.into, tensors or (), strict=True))
            states[index].update(known, ready=True, stale=False)
            if isinstance(self.blocks[index], EKFAC):
                states[index]["scales_weight"] = 0.0

    def measure_scales(self, states: list[BlockState], sums: Sums) -> dict[int, Tensor]:
        """EKFAC's diagonals in the bases of `states`, from this rank's `sums`, by the block's position."""
        blocks = {index: block for index in sorted(sums.blocks) if isinstance(block := self.blocks[index], EKFAC)}
        scales = {index: torch.zeros_like(states[index]["scales"]) for index in blocks if states[index]["ready"]}
        for index, grads, share in sums.kept:
            if index in scales:
                scales[index] += share * blocks[index].measure_scales(states[index], grads)
        return scales

    def fold_scales(self, states: list[BlockState], scales: dict[int, Tensor], decay: float, robust: bool) -> None:
        """Put EKFAC's new moving averages into `states`. `scales` are used up."""
        for index, value in scales.items():
            state = states[index]
            state["scales_weight"] = decay * state["scales_weight"] + 1
            if robust and state["scales_weight"] == 1 and state["weight"] > YOUNG_WEIGHT:
                # The average restarts, but its trace is the same in any basis.
                value.mul_(shrinkage("scales", value.sum(), state["scales"].sum()))
            _average_in(state, "scales", value, state["scales_weight"], robust)

    def precondition(
        self, states: list[BlockState], grads: Tensors, damping: Mapping[str, float]
    ) -> tuple[Tensors, list[tuple[list[str], Tensor]]]:
        """The damped inverse times `grads`. Also, for each block, its keys and that product's dot with `grads`."""
        products, dots = [], []
        for block, state in zip(self.blocks, states, strict=True):
            layer = block.layer
            if keys := [slot.key for slot in layer.slots if slot.key in grads]:
                matrices, gamma = layer.join(grads), damping[layer.lead.key]
                product = block.precondition(state, matrices, gamma) if state["ready"] else matrices / gamma
                dots.append((keys, torch.dot(product.flatten(), matrices.flatten())))
                products.append((layer, product))
        return by_parameter(products, {key: grad.shape for key, grad in grads.items()}), dots

    def quadratic_form(self, states: list[BlockState], vector: Tensors) -> float:
        """vector^T C vector, with C the undamped blocks."""
        total = 0.0
        for block, state in zip(self.blocks, states, strict=True):
            if any(slot.key in vector for slot in block.layer.slots):
                matrices = block.layer.join(vector)
                total += float((matrices * block.multiply(state, matrices)).sum())
        return total

    def summary(self, unseen: Collection[int] = (), step_elements: Mapping[str, int] | None = None) -> str:
        """A table of each parameter's block. A block's memory stands with its first parameter."""
        params = self._forms
        copies = {key: count / max(params[key].numel(), 1) for key, count in (step_elements or {}).items()}
        rows, total = [("parameter", "shape", "tag", "block", "memory")], 0
        for index, block in enumerate(self.blocks):
            layer = block.layer
            width = params[layer.lead.key].itemsize
            elements = sum(map(math.prod, block.state_shapes().values()))
            elements += round(sum(copies.get(slot.key, 1) * slot.of(params[slot.key]).numel() for slot in layer.slots))
            total += width * elements
            tag = layer.tag + ", tied" * layer.tied + ", from its gradient" * (index in unseen)
            for slot in layer.slots:
                shape = "x".join(map(str, slot.of(params[slot.key]).shape)) or "1"
                rest = (
                    (block.describe(), _bytes(width * elements)) if slot is layer.lead else (f"with {block.name}", "")
                )
                rows.append((self._label(slot), shape, tag, *rest))
        share = self.generic_share()
        rows.append(("total", "", f"{share:.1%} generic" if share else "", "", _bytes(total)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def generic_share(self) -> float:
        """The share of all elements that belong to no layer that K-FAC knows."""
        sizes = [(math.prod(block.layer.shape), block.layer.tag) for block in self.blocks]
        return sum(size for size, tag in sizes if tag == "generic") / max(sum(size for size, _ in sizes), 1)

    def _label(self, slot: Slot) -> str:
        return slot.label(self._names[slot.key])


def _average_in(state: BlockState, name: str, value: Tensor, weight: float, robust: bool) -> None:
    value = value.to(state[name]).contiguous()
    state[name] = next_averages(name, state[name][None], value[None], weight, robust, in_place=False)[0]


def _zeros(param: Tensor, device: torch.device | None) -> Tensor:
    return torch.zeros(param.shape, dtype=working_dtype(param), device=device or param.device)


def _bytes(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"
