"""`WindowSums`: the curvature of the micro-batches that a `MultiSteps` around `KFAC` has accepted."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from torchlopt._precision import working_dtype
from torchlopt.kfac.curvature.matrix import Curvature
from torchlopt.kfac.curvature.sums import Sums
from torchlopt.optim.state import Entries, SplitState


class WindowSums:
    """`count` numbers the passes, whose probes must differ. `factor` is set when the window closes."""

    def __init__(self) -> None:
        self.sums, self.count, self.factor = Sums(), 0, 1.0

    def saved(self, curvature: Curvature, params: Mapping[str, Tensor], with_terms: bool) -> SplitState:
        """The window as entries whose names and shapes never change, as distributed checkpoints need."""
        own: dict[str, Entries] = {key: {} for key in params}
        for index, key, name, entry, shape in _places(curvature):
            value = self.sums.blocks.get(index, {}).get(name)
            own[key][f"{entry}/present"] = value is not None
            like = params[key]
            own[key][entry] = like.new_zeros(shape, dtype=working_dtype(like)) if value is None else value
        shared = {
            "sums/passes": self.count,
            "sums/weight": self.sums.weight,
            "sums/loss_scale": float(self.sums.loss_scale),
        }
        return SplitState(shared | ({"sums/terms": float(self.sums.terms)} if with_terms else {}), own)

    @classmethod
    def loaded(cls, curvature: Curvature, saved: SplitState) -> "WindowSums":
        """Undo `saved`."""
        window = cls()
        window.count = saved.shared["sums/passes"]
        window.sums.weight, window.sums.loss_scale = saved.shared["sums/weight"], saved.shared["sums/loss_scale"]
        window.sums.terms = saved.shared.get("sums/terms", 0.0)
        for index, key, name, entry, _ in _places(curvature):
            if saved.own.get(key, {}).get(f"{entry}/present"):
                window.sums.blocks.setdefault(index, {})[name] = saved.own[key][entry]
        return window


def _places(curvature: Curvature) -> Iterator[tuple[int, str, str, str, tuple[int, ...]]]:
    for index, block in enumerate(curvature.blocks):
        lead = block.layer.lead
        for name, shape in block.sum_shapes().items():
            yield index, lead.key, name, f"sums/{lead.prefix}{name}", shape
