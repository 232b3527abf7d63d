"""`Bucket`: layers of one form, whose state lies in stacks, so that their factors are averaged all at once."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torchlopt.kfac.blocks.base import Block, Tensors
from torchlopt.kfac.curvature.averages import next_averages
from torchlopt.kfac.curvature.model import ModelCurvature
from torchlopt.optim.state import Entries


class Bucket:
    """Takes over the tensors in the `own` entries of its blocks' leads, and puts views of its stacks in their place."""

    def __init__(self, blocks: Mapping[int, Block], own: Mapping[str, Entries]) -> None:
        self.numbers, self.blocks = list(blocks), list(blocks.values())
        self._leads = [block.layer.lead for block in self.blocks]
        self._entries = [own[lead.key] for lead in self._leads]
        self._stacks: Tensors = {}
        for name in self.blocks[0].state_shapes():
            self._stacks[name] = stack = torch.stack([self._entry(place, name) for place in range(len(blocks))])
            for place, view in enumerate(stack.unbind()):
                self._set_entries(place, **{name: view})
        self._averaged = [name for name in "AGD" if name in self._stacks]

    def update_factors_(self, sums: Mapping[int, Tensors], decay: float, is_robust: bool) -> None:
        """Fold in the `sums` of those layers that have any."""

        def kind(place: int) -> Any:
            return self.numbers[place] in sums and (self._entry(place, "weight"),)

        for (before,), run in self._runs(kind):
            weight, places = decay * before + 1, range(run.start, run.stop)
            found = [self.blocks[place].statistics(sums[self.numbers[place]]) for place in places]
            for name in self._averaged:
                average = self._stacks[name][run]
                # The model may have been converted since an open window of `MultiSteps` measured.
                value = torch.stack([each[name] for each in found]).to(average)
                next_averages(name, average, value, weight, is_robust, in_place=True)
            for place in places:
                self._set_entries(place, weight=weight, stale=True)

    def _runs(self, kind: Callable[[int], Any]) -> Iterator[tuple[Any, slice]]:
        """The stretches of layers that are of one kind, unless that is False."""
        for found, run in itertools.groupby(range(len(self.blocks)), kind):
            if found:
                places = list(run)
                yield found, slice(places[0], places[-1] + 1)

    def _entry(self, place: int, name: str) -> Any:
        return self._entries[place][self._leads[place].prefix + name]

    def _set_entries(self, place: int, **values: Any) -> None:
        self._entries[place].update((self._leads[place].prefix + name, value) for name, value in values.items())


def blocks_by_form(curvature: ModelCurvature, group_of: Mapping[str, int]) -> list[dict[int, Block]]:
    """Those that can share a bucket, by their numbers."""
    forms = {
        number: (
            group_of[layer.lead.key],
            place_of(curvature.params[layer.lead.key]),
            layer.tag == "embedding",
            *layer.form,
        )
        for number, layer in enumerate(block.layer for block in curvature.blocks)
        if math.prod(layer.shape)
    }
    return [{number: curvature.blocks[number] for number in numbers} for numbers in alike(forms).values()]


def place_of(tensor: Tensor) -> tuple[torch.device, torch.dtype]:
    """What the members of a stack must share."""
    return tensor.device, tensor.dtype


def alike(kinds: Mapping[Any, Hashable]) -> dict[Any, list[Any]]:
    """The names of each kind."""
    found = defaultdict(list)
    for name, kind in kinds.items():
        found[kind].append(name)
    return found
