"""The arguments that both forms of K-FAC take."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torchlopt._checks import check_count, check_finite, check_not_negative, check_positive
from torchlopt._distributed import Ranks, check_group, ranks_of
from torchlopt.kfac.blocks import Block, Diagonal, Kronecker
from torchlopt.kfac.capture.layers import MATRIX_TAGS, TAGS
from torchlopt.kfac.losses.probes import ESTIMATION_MODES


@dataclass(kw_only=True, eq=False)
class Settings:
    """See `kfac.Optimizer`."""

    min_damping: float = 1e-8
    max_damping: float = math.inf
    norm_constraint: float | None = None
    num_burnin_steps: int = 10
    estimation_mode: str = "fisher_gradients"
    curvature_ema: float = 0.95
    robust_curvature: bool = False
    curvature_update_period: int = 1
    inverse_update_period: int = 5
    use_exact_inverses: bool = False
    max_factor_size: int = 4096
    register_only_generic: bool = False
    layer_tag_to_block_cls: Mapping[str, type[Block]] | None = None
    patterns_to_skip: Sequence[str] = ()
    use_adaptive_learning_rate: bool = False
    use_adaptive_momentum: bool = False
    use_adaptive_damping: bool = False
    initial_damping: float | None = None
    damping_adaptation_interval: int = 5
    damping_adaptation_decay: float = 0.9
    damping_lower_threshold: float = 0.25
    damping_upper_threshold: float = 0.75
    multi_device: bool = False
    process_group: Any = None
    seed: int = 0
    # A layer with very many rows is measured on a sample of them, and a GPU multiplies in TF32.
    _economises: ClassVar[bool] = False
    _has_velocity: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._check_curvature()
        self._check_tagging()
        self._check_control()
        check_group(self.multi_device, self.process_group)

    @property
    def _adapts_step(self) -> bool:
        return self.use_adaptive_learning_rate or self.use_adaptive_momentum

    def _block_class(self, tag: str) -> type[Block]:
        return (self.layer_tag_to_block_cls or {}).get(tag, Kronecker if tag in MATRIX_TAGS else Diagonal)

    def _periods(self, step: int) -> tuple[int, int]:
        return self.curvature_update_period, self.inverse_update_period

    def _burns_in(self, counters: Mapping[str, Any]) -> bool:
        return counters["burnin_steps"] < self.num_burnin_steps

    def _curvature_due(self, counters: Mapping[str, Any]) -> bool:
        return self._burns_in(counters) or counters["step"] % self._periods(counters["step"])[0] == 0

    def _inverses_due(self, counters: Mapping[str, Any]) -> bool:
        return counters["step"] % self._periods(counters["step"])[1] == 0

    def _clamped(self, damping: float) -> float:
        return min(max(damping, self.min_damping), self.max_damping)

    def _ranks(self) -> Ranks:
        return ranks_of(self.multi_device, self.process_group)

    def _check_curvature(self) -> None:
        if self.estimation_mode not in ESTIMATION_MODES:
            raise ValueError(f"estimation_mode must be one of {ESTIMATION_MODES}, got {self.estimation_mode!r}.")
        check_count("num_burnin_steps", self.num_burnin_steps, minimum=0)
        check_count("seed", self.seed, minimum=0)
        for name in ("curvature_update_period", "inverse_update_period", "max_factor_size"):
            check_count(name, getattr(self, name))
        if self.curvature_update_period > self.inverse_update_period:
            raise ValueError(
                f"curvature_update_period={self.curvature_update_period} exceeds inverse_update_period="
                f"{self.inverse_update_period}, so the same factors would be inverted again. Raise the latter."
            )
        check_finite("curvature_ema", self.curvature_ema)
        if not 0 <= self.curvature_ema <= 1:
            raise ValueError(f"curvature_ema must be from 0 to 1, got {self.curvature_ema!r}.")

    def _check_tagging(self) -> None:
        if isinstance(self.patterns_to_skip, str) or not all(isinstance(item, str) for item in self.patterns_to_skip):
            raise TypeError(
                f"patterns_to_skip must be a list of strings, as in ['conv'], got {self.patterns_to_skip!r}."
            )
        for tag, block_class in (self.layer_tag_to_block_cls or {}).items():
            if tag not in TAGS:
                raise ValueError(f"layer_tag_to_block_cls has the tag {tag!r}. The tags are {', '.join(TAGS)}.")
            if not (isinstance(block_class, type) and issubclass(block_class, Block)):
                raise TypeError(
                    f"layer_tag_to_block_cls maps {tag!r} to {block_class!r}. "
                    "Pass the class kfac.Kronecker, KroneckerReduce, EKFAC, Diagonal or Full."
                )

    def _check_control(self) -> None:
        check_not_negative("min_damping", self.min_damping)
        if not self.max_damping >= self.min_damping:
            raise ValueError(f"max_damping={self.max_damping!r} must be at least min_damping={self.min_damping!r}.")
        if self.norm_constraint is not None:
            check_positive("norm_constraint", self.norm_constraint)
            if self.use_adaptive_learning_rate:
                raise ValueError("norm_constraint and use_adaptive_learning_rate both set the step's size. Drop one.")
        if self.use_adaptive_damping != (self.initial_damping is not None):
            raise ValueError("use_adaptive_damping=True and initial_damping need each other. Pass both, or neither.")
        if self.initial_damping is not None:
            check_positive("initial_damping", self.initial_damping)
        check_count("damping_adaptation_interval", self.damping_adaptation_interval)
        check_positive("damping_adaptation_decay", self.damping_adaptation_decay)
        if self.damping_adaptation_decay > 1:
            raise ValueError(f"damping_adaptation_decay must be at most 1, got {self.damping_adaptation_decay!r}.")
        if not self.damping_lower_threshold <= self.damping_upper_threshold:
            raise ValueError(
                f"damping_lower_threshold={self.damping_lower_threshold!r} must be at most "
                f"damping_upper_threshold={self.damping_upper_threshold!r}."
            )
