"""`PlansRun`: how an optimizer that steps by Helm's schedule is told the length of its run, and its epochs."""

from typing import Any

import torch
from torch import Tensor

from torchlopt import _cuda_graph
from torchlopt._checks import check_count
from torchlopt.learned.helm.schedule import Schedule, finishing_in
from torchlopt.optim.base import VersionedOptimizer
from torchlopt.optim.state import Entries


class PlansRun(VersionedOptimizer):
    """Its shared state has a "count", and the `Schedule` under "model/"."""

    # What the user has said, or else a trainer. Lightning's proxy would lose an assignment, so it is a dict.
    _length: dict[str, int | None]
    _own_epochs: float | None = None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, also in mid-run. Their state is made at the next step."""
        super().add_param_group(param_group)
        self._set_epochs(self.param_groups[0].get("epochs"))

    @torch.no_grad()
    def finish_in(self, steps: int) -> None:
        """Plan to end `steps` steps from now. It can be called again, also after the end, to go on."""
        check_count("steps", steps)
        if not (shared := self._shared_state()):
            self._length["own"] = steps
            return
        _cuda_graph.refuse_capture(shared["count"].device, "finish_in would be replayed", "Call it between replays.")
        _replan_(shared, steps)
        self._cache.pop("horizon", None)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_length": self._length, "_own_epochs": self._own_epochs}

    def _plan_run(self, num_steps: int | None, epochs: float | None) -> None:
        self._length, self._own_epochs = {"own": num_steps, "trainers": None}, epochs
        self._set_epochs(epochs)

    def _plans_run(self) -> bool:
        """If not, it has no such state, and trainers tell it nothing."""
        return True

    def _planned_steps(self) -> int | None:
        return self._length["own"] or self._length["trainers"]

    @torch.no_grad()
    def _follow_trainer(self, total: int, done: int) -> None:
        """A trainer will go from step `done` to `total`. A resumed run keeps its plan if that was for `total`."""
        if self._length["own"] is not None or done >= total:
            return
        self._length["trainers"] = total
        if (shared := self._shared_state()) and not (done and shared["model/num_steps"] == total):
            self.finish_in(total - done)
            shared["model/num_steps"].fill_(total)

    def _follow_epochs(self, epochs: float) -> None:
        """A trainer's run passes over its data this often."""
        if self._own_epochs is None:
            self._set_epochs(epochs)

    def _set_epochs(self, epochs: float | None) -> None:
        # Not a default: `torch.distributed.checkpoint` would ask older checkpoints for it.
        if epochs is not None:
            for group in self.param_groups:
                group["epochs"] = float(epochs)

    def _steps_taken(self) -> int:
        """It waits for the device."""
        return int(self._shared_state().get("count", 0))

    def _follow_own_length_(self, loaded: Entries) -> None:
        if (wanted := self._length["own"]) is not None and wanted != loaded["model/num_steps"]:
            _replan_(loaded, wanted - loaded["count"])
            loaded["model/num_steps"].fill_(wanted)

    def _follow_stored_state(self) -> None:
        super()._follow_stored_state()
        self._set_epochs(self._own_epochs)

    def _past_the_end(self) -> str:
        return "To go on, call finish_in(steps) with the number of steps to come."


def _replan_(shared: Entries, steps: Tensor | int) -> None:
    """In place, so that a CUDA graph follows."""
    old = Schedule(*(shared[f"model/{name}"] for name in Schedule._fields))
    for entry, value in zip(old, finishing_in(old, shared["count"], steps), strict=True):
        entry.copy_(value)
