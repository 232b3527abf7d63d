"""`fit_curvature`: the curvature of a model's loss on a data set."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from torchlopt._distributed import Ranks, check_group, ranks_of
from torchlopt._precision import no_autocast
from torchlopt._random import stream
from torchlopt.kfac.blocks import EKFAC, Block
from torchlopt.kfac.blocks.base import BlockState, Tensors
from torchlopt.kfac.capture.graph import forget
from torchlopt.kfac.capture.layer_grads import LayerGrads
from torchlopt.kfac.curvature.estimator import CurvatureEstimator
from torchlopt.kfac.curvature.model import ModelCurvature
from torchlopt.kfac.curvature.sums import Sums
from torchlopt.kfac.fitted.dense import FitRecorder
from torchlopt.kfac.fitted.matrix import FittedCurvature
from torchlopt.kfac.fitted.passes import NO_BATCHES, Batch, evaluating, parts_of, unwrapped
from torchlopt.kfac.fitted.progress import counted
from torchlopt.kfac.losses.criteria import Objective
from torchlopt.kfac.losses.probes import Terms, is_exact
from torchlopt.kfac.settings import Settings
from torchlopt.optim.groups import members_of

_SETTINGS = ("layer_tag_to_block_cls", "max_factor_size", "patterns_to_skip", "robust_curvature", "seed")
_MakeEstimator = Callable[..., CurvatureEstimator]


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
    progress: bool | None = None,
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
        progress: Show a bar for each pass on standard error. By default, on a terminal, for the first process, and
            once a pass has taken a second.
        **settings: `layer_tag_to_block_cls`, `max_factor_size`, `patterns_to_skip`, `robust_curvature` and `seed`, as
            for `kfac.Optimizer`. `kfac.EKFAC` blocks go through the batches twice.
    """
    model = unwrapped(model, "fit_curvature")
    if unknown := sorted(settings.keys() - set(_SETTINGS)):
        raise TypeError(f"fit_curvature got the unknown argument {unknown[0]!r}. See help(kfac.fit_curvature).")
    if progress is not None and not isinstance(progress, bool):
        raise TypeError(f"progress must be True, False or None, got {progress!r}.")
    check_group(multi_device, process_group)
    chosen = Settings(estimation_mode=estimation_mode, **settings)
    objective = Objective(loss, reduction, class_dim, output_fn, None, estimation_mode == "fisher_empirical")
    fit = _Fit(model, objective, chosen, ranks_of(multi_device, process_group), progress)
    if fit.has_ekfac and isinstance(batches, Iterator):
        batches = list(batches)
    with evaluating(model):
        states = fit.factors(batches)
        if fit.has_ekfac:
            fit.correct_eigenvalues(states, batches)
    return FittedCurvature._of_blocks(fit.curvature, states, copy=False)


class _FactorEstimator(CurvatureEstimator):
    """Adds to `totals`, so that a batch needs no factors of its own."""

    _keeps_gradients = False

    def __init__(self, totals: dict[int, Tensors], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.sums.blocks = totals


class _ScaleEstimator(CurvatureEstimator):
    """Adds to EKFAC's `scales`, in the bases of `states`, and measures nothing else."""

    def __init__(self, states: Sequence[BlockState], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._states = states

    def _take(self, index: int, grads: LayerGrads) -> None:
        block: Any = self._blocks[index]
        self._states[index]["scales"].add_(block.measure_scales(self._states[index], grads))


class _Fit:
    def __init__(
        self, model: nn.Module, objective: Objective, settings: Settings, ranks: Ranks, progress: bool | None
    ) -> None:
        params = [param for param in model.parameters() if param.requires_grad]
        self._model, self._objective, self._settings, self._ranks = model, objective, settings, ranks
        self.curvature = ModelCurvature(model, members_of([{"params": params}]), settings)
        self._device = params[0].device
        self.has_ekfac = any(isinstance(block, EKFAC) for block in self.curvature.blocks)
        self._progress = False if progress is None and ranks.rank else progress
        self._unseen: set[int] = set()
        # A generic block sees only a batch's gradient, in which the examples' probes mix unless they are random.
        is_random = not is_exact(settings.estimation_mode) and not objective.empirical
        self._goes_one_by_one = not is_random and self.curvature.generic_share() > 0

    def factors(self, batches: Iterable[Any]) -> list[BlockState]:
        """The blocks' states. What a fit has no use for, such as inverses, stays on the meta device."""
        curvature, total = self.curvature, Sums()
        total.weight = self._pass("Factors", batches, curvature.blocks, partial(_FactorEstimator, total.blocks))
        total.complete()
        total.scale(1 / (total.weight or 1))
        likes = curvature.likes()
        total.join_ranks(self._ranks, curvature.blocks, likes)
        if not total.weight:
            raise ValueError(NO_BATCHES)
        if not total.are_finite():
            raise ValueError("The curvature is not finite. Check the batches and the model for NaN and infinities.")
        self._divisor = 1.0 if self._objective.adds_up else total.weight
        total.scale(total.weight / self._divisor)
        states = curvature.read(curvature.layout)
        for index, (block, state) in enumerate(zip(curvature.blocks, states, strict=True)):
            like = likes[block.layer.lead.key]
            if index in total.blocks:
                found = block.statistics(total.blocks.pop(index))
                state.update({name: value.to(like).contiguous() for name, value in found.items()}, weight=1.0)
            else:
                state.update({name: like.new_zeros(state[name].shape) for name in "AGDM" if name in state})
        curvature.warn_of_blind_spots(curvature.write(curvature.layout, states), {}, self._unseen)
        return states

    def correct_eigenvalues(self, states: list[BlockState], batches: Iterable[Any]) -> None:
        """Give the EKFAC blocks their bases and their scales."""
        curvature = self.curvature
        # The others count as ready, so that they are not inverted.
        for block, state in zip(curvature.blocks, states, strict=True):
            state["ready"] = not isinstance(block, EKFAC)
        curvature.refresh(states, (), False, dict.fromkeys(curvature.params, 1.0), self._ranks)
        chosen = [index for index, state in enumerate(states) if "scales" in state and state["ready"]]
        blocks, states = [curvature.blocks[index] for index in chosen], [states[index] for index in chosen]
        for state in states:
            state.update(scales=state["A"].new_zeros(state["scales"].shape), scales_weight=1.0)
        self._pass("Eigenvalues", batches, blocks, partial(_ScaleEstimator, states))
        self._ranks.sum_([state["scales"].div_(self._divisor) for state in states])

    def _pass(self, title: str, batches: Iterable[Any], blocks: Sequence[Block], make: _MakeEstimator) -> float:
        """Measure each batch with an estimator from `make`, and return their total weight."""
        weight, number = 0.0, itertools.count()
        with counted(batches, title, self._progress) as shown:
            for batch in shown:
                for part in parts_of(batch, self._device, self._goes_one_by_one):
                    key = stream(self._settings.seed, self._ranks.rank, next(number), device=self._device)
                    weight += self._measure(part, make(self, blocks, self.curvature.params, self._settings, key))
        return weight

    @torch.enable_grad()
    def _measure(self, batch: Batch, estimator: CurvatureEstimator) -> float:
        """The batch's weight. Its loss is multiplied by that, so that the batches' sums add up."""
        with ExitStack() as recording:
            recorder = recording.enter_context(FitRecorder(self, self.curvature.tagged, self._model))
            output = batch.output_of(self._model)
            if not callable(self._objective.loss) and self._objective.output_fn is None:
                # Nothing of the user's is left to record, and the recorder slows each operation.
                recording.close()
            found = self._objective.of_batch(output, batch.y, recorder.loss_calls, recorder.losses, batch.size)
        weight = found[0][1].divisor if found else 0.0
        with no_autocast(self._device):
            for number, (z, (loss, divisor, gradient)) in enumerate(found, 1):
                gradient = None if gradient is None else gradient * weight
                terms = Terms.of(loss, weight / divisor, get_gradient_edge(z), gradient)
                # A batch whose labels are all ignored has no terms.
                if terms.c.any() and z.numel():
                    estimator.add([terms], batch.size, is_last=number == len(found))
        estimator.flush()
        forget(self, estimator.edges)
        if isinstance(estimator, _FactorEstimator):
            self._unseen |= estimator.unseen
        return weight if estimator.sums.loss_scale != 0 else 0.0
