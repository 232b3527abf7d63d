"""The drop-in's defaults, which follow the scale of the loss and the age of the run."""

from dataclasses import dataclass, fields
from typing import Any

from torchlopt.kfac.settings import Settings

LEARNING_RATE = 0.1
MOMENTUM = 0.8
# These three are for a loss that is a mean over its terms, and grow with the sum of the terms' coefficients.
DAMPING = 1e-3
NORM_CONSTRAINT = 1e-2
TRUST_REGION = 1e-2
# The curvature moves fastest at the start. From each of these steps on: the periods of curvature and inverses.
PERIODS = {0: (1, 5), 20: (2, 10), 60: (5, 20), 200: (10, 40)}


@dataclass(kw_only=True, eq=False)
class DropInSettings(Settings):
    """`multi_device` may be None, for automatic."""

    num_burnin_steps: int = 0
    scales_constraint: bool = False
    grows_periods: bool = False

    @property
    def _adapts(self) -> bool:
        return self._adapts_step or self.use_adaptive_damping

    def constraint_at(self, loss_scale: float, lr: float) -> float | None:
        """The norm constraint. The automatic one follows `lr`, which would otherwise have no effect while it binds."""
        if not self.scales_constraint:
            return self.norm_constraint
        return loss_scale * (TRUST_REGION if self.use_adaptive_learning_rate else NORM_CONSTRAINT * lr**2)

    def _periods(self, step: int) -> tuple[int, int]:
        if not self.grows_periods:
            return super()._periods(step)
        return PERIODS[max(start for start in PERIODS if start <= step)]


def resolve(
    lr: Any, damping: Any, momentum: Any, norm_constraint: Any, multi_device: bool | None, given: dict[str, Any]
) -> tuple[DropInSettings, dict[str, Any]]:
    """The settings, and the defaults of the param groups, from the arguments of `KFAC`."""
    if unknown := sorted(given.keys() - {field.name for field in fields(Settings)}):
        raise TypeError(f"KFAC got the unknown argument {unknown[0]!r}. See help(torchlopt.KFAC).")
    periods = ("curvature_update_period", "inverse_update_period")
    given = {name: value for name, value in given.items() if value is not None or name not in periods}
    adapts_rate = given.get("use_adaptive_learning_rate", False)
    if given.get("use_adaptive_momentum") and momentum is not None:
        raise ValueError("momentum and use_adaptive_momentum both set the momentum. Drop one.")
    if given.get("initial_damping") is not None and damping is not None:
        raise ValueError("damping and initial_damping both set the first damping. Drop one.")
    if given.get("use_adaptive_damping"):
        damping = given.get("initial_damping") or damping
        given["initial_damping"] = damping or DAMPING
    settings = DropInSettings(
        norm_constraint=None if norm_constraint == "auto" else norm_constraint,
        scales_constraint=norm_constraint == "auto",
        grows_periods=not given.keys() & periods,
        multi_device=True if multi_device is None and given.get("process_group") else multi_device,  # type: ignore[arg-type]
        **given,
    )
    lr = (1.0 if adapts_rate else LEARNING_RATE) if lr is None else lr
    return settings, {"lr": lr, "momentum": MOMENTUM if momentum is None else momentum, "damping": damping}
