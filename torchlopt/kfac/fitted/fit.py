"""`fit_curvature`: the curvature of a model's loss on a data set."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from torchlopt._distributed import Ranks, check_group, ranks_of
from torchlopt._precision import no_autocast, working_dtype
from torchlopt._random import stream
from torchlopt.kfac.blocks import EKFAC
from torchlopt.kfac.blocks.base import BlockState, add_into
from torchlopt.kfac.capture.graph import forget
from torchlopt.kfac.capture.recording import LayerRecorder
from torchlopt.kfac.curvature.estimator import CurvatureEstimator
from torchlopt.kfac.curvature.model import ModelCurvature
from torchlopt.kfac.curvature.sums import Sums
from torchlopt.kfac.fitted.matrix import FittedCurvature
from torchlopt.kfac.fitted.passes import NO_BATCHES, Batch, evaluating, parts_of, unwrapped
from torchlopt.kfac.losses.criteria import Objective
from torchlopt.kfac.losses.probes import Terms, is_exact
from torchlopt.kfac.settings import Settings
from torchlopt.optim.groups import members_of

_SETTINGS = ("layer_tag_to_block_cls", "max_factor_size", "patterns_to_skip", "robust_curvature", "seed")


def fit_curvature(
    model: nn.Module,
    batches: Iterable[Any],
    loss: Any = "cross_entropy",
    estimation_mode: str = "fisher_gradients",
    *,
    reduction: str = "mean",
    class_dim: int = -1,
    output_fn: Callable[[Any], Any] | None = None,
    multi_device: bool | None = None,
    process_group: Any = None,
    **settings: Any,
) -> FittedCurvature:
    """The K-FAC curvature of the loss over all examples of `batches`, for the parameters that require a gradient.

    The model runs in evaluation mode, and is left as it was.

    Args:
        model: The module whose output the loss reads.
        batches: Pairs `(x, y)`, for `model(x)`, or for `model(**x)` if x is a dict. They may differ in size.
        loss: As for `KFAC`, and so are `reduction`, `class_dim` and `output_fn`. A mean is over all batches.
        estimation_mode: As for `KFAC`. "ggn_exact" has no noise, and takes a backward pass for each output.
        multi_device: Pool the batches of all processes, or of `process_group`. By default, if there are several.
        **settings: `layer_tag_to_block_cls`, `max_factor_size`, `patterns_to_skip`, `robust_curvature` and `seed`, as
            for `kfac.Optimizer`. `kfac.EKFAC` blocks go through the batches twice.
    """
    model = unwrapped(model, "fit_curvature")
    if unknown := sorted(settings.keys() - set(_SETTINGS)):
        raise TypeError(f"fit_curvature got the unknown argument {unknown[0]!r}. See help(kfac.fit_curvature).")
    check_group(multi_device, process_group)
    chosen = Settings(estimation_mode=estimation_mode, **settings)
    objective = Objective(loss, reduction, class_dim, output_fn, None, estimation_mode == "fisher_empirical")
    fit = _Fit(model, objective, chosen, ranks_of(multi_device, process_group))
    if fit.has_ekfac and isinstance(batches, Iterator):
        batches = list(batches)
    with evaluating(model):
        states = fit.factors(batches)
        if fit.has_ekfac:
            fit.correct_eigenvalues(states, batches)
    return FittedCurvature._of_blocks(fit.curvature, states)


class _Fit:
    def __init__(self, model: nn.Module, objective: Objective, settings: Settings, ranks: Ranks) -> None:
        params = [param for param in model.parameters() if param.requires_grad]
        self._model, self._objective, self._settings, self._ranks = model, objective, settings, ranks
        self.curvature = ModelCurvature(model, members_of([{"params": params}]), settings)
        self._device = params[0].device
        self.has_ekfac = any(isinstance(block, EKFAC) for block in self.curvature.blocks)
        self._unseen: set[int] = set()
        # A generic block sees only a batch's gradient, in which the examples' probes mix unless they are random.
        is_random = not is_exact(settings.estimation_mode) and not objective.empirical
        self._goes_one_by_one = not is_random and self.curvature.generic_share() > 0

    def factors(self, batches: Iterable[Any]) -> list[BlockState]:
        curvature, params, total = self.curvature, self.curvature.params, Sums()
        for sums in self._measured(batches):
            sums.kept = []
            total.absorb(sums)
        likes = {key: param.new_zeros((), dtype=working_dtype(param)) for key, param in params.items()}
        total.join_ranks(self._ranks, curvature.blocks, likes)
        if not total.weight:
            raise ValueError(NO_BATCHES)
        if not total.are_finite():
            raise ValueError("The curvature is not finite. Check the batches and the model for NaN and infinities.")
        self._divisor = 1.0 if self._objective.adds_up else total.weight
        total.scale(total.weight / self._divisor)
        own = curvature.init(params)
        curvature.fold(states := curvature.read(own), total, 1.0, robust=False)
        self.curvature.warn_of_blind_spots(curvature.write(own, states), {}, self._unseen)
        return states

    def correct_eigenvalues(self, states: list[BlockState], batches: Iterable[Any]) -> None:
        self.curvature.refresh(states, (), True, dict.fromkeys(self.curvature.params, 1.0), self._ranks)
        scales = {index: torch.zeros_like(state["scales"]) for index, state in enumerate(states) if "scales" in state}
        for sums in self._measured(batches):
            sums.scale(sums.weight / self._divisor)
            add_into(scales, self.curvature.measure_scales(states, sums))
        self._ranks.sum_(list(scales.values()))
        self.curvature.fold_scales(states, scales, 1.0, robust=False)

    def _measured(self, batches: Iterable[Any]) -> Iterator[Sums]:
        parts = (part for batch in batches for part in parts_of(batch, self._device, self._goes_one_by_one))
        return filter(lambda sums: sums.weight, map(self._measure, enumerate(parts)))

    @torch.enable_grad()
    def _measure(self, numbered: tuple[int, Batch]) -> Sums:
        (number, batch), settings, params = numbered, self._settings, self.curvature.params
        with LayerRecorder(self, self.curvature.tagged, self._model) as recorder:
            output = batch.output_of(self._model)
            found = self._objective.of_batch(output, batch.y, recorder.loss_calls, recorder.losses, batch.size)
        key = stream(settings.seed, self._ranks.rank, number, device=self._device)
        estimator = CurvatureEstimator(self, self.curvature.blocks, params, settings, key)
        with no_autocast(self._device):
            for z, declared in found:
                terms = Terms.of(declared.loss, 1 / declared.divisor, get_gradient_edge(z), declared.gradient)
                estimator.add([terms], batch.size)
        sums = estimator.finish()
        forget(self, estimator.edges)
        self._unseen |= estimator.unseen
        # A batch whose labels are all ignored has no terms.
        sums.weight = found[0][1].divisor if found and sums.loss_scale != 0 else 0.0
        return sums
