"""What the controller reads and writes. Each field has an entry for each tensor of the model.

The kernels fill `Sums` and follow `Controls`, so csrc/call.h has those two as well. They know nothing of the rest.
"""

from typing import NamedTuple

from torch import Tensor


class Signals(NamedTuple):
    """What a tensor remembers. The first three are `Start`'s.

    Their number must stay, since `torch.distributed.checkpoint` reads only into the shapes that were saved.

    Attributes:
        output: 1 for an output layer, 2 for one that is looked up too (a tied one), and otherwise 0.
        is_table: 1 or 0.
        max_step: That of its last `Settings`, for a resumed run.
        peak_grad_size: The highest `grad_size` since its first steps.
        age: Its number of steps.
        grad_size: A running mean of the gradient's mean absolute value, which no one batch can move far.
        slow_log: A slower running mean of that one's logarithm.
        path_slope: The gradient's slope along the recent path, over `response`. Below 0, the path has overshot.
        run_path_slope: The same, averaged over more of the run.
        agreement: How much of the momentum each new gradient repeats.
        response: The running mean of what one gradient takes off its own batch's loss, by the steps that it causes.
        gain: The logarithm of what it has learned to multiply its step by.
        step, momentum, decay: The last choices.
    """

    first_square: Tensor
    correlation: Tensor
    irregularity: Tensor
    output: Tensor
    is_table: Tensor
    max_step: Tensor
    peak_grad_size: Tensor
    age: Tensor
    grad_size: Tensor
    slow_log: Tensor
    path_slope: Tensor
    run_path_slope: Tensor
    agreement: Tensor
    response: Tensor
    gain: Tensor
    step: Tensor
    momentum: Tensor
    decay: Tensor


class Sums(NamedTuple):
    """Before the step. The first is over all elements, and the rest are over those that are watched.

    Attributes:
        grad_size: Of the gradient's absolute values.
        zeros: The number of its zeros.
        grad_path: Of the gradient times the weighted sum of past steps, which the state keeps as "trace".
    """

    grad_size: Tensor
    zeros: Tensor
    grad_path: Tensor
    grad_momentum: Tensor
    momentum_square: Tensor
    param_square: Tensor


class Shapes(NamedTuple):
    """A tensor's kind, the sides of its matrices, its numbers of elements, and the layout of its gradient."""

    is_vector: Tensor
    is_tall: Tensor
    rows: Tensor
    columns: Tensor
    elements: Tensor
    watched: Tensor
    is_sparse: Tensor


class Settings(NamedTuple):
    """What the user has said in a tensor's param group.

    Attributes:
        max_step: The limit on the step, or 0 for none.
        chooses_decay: 1 if the decay is left to the controller, and 0 if it is `weight_decay`.
        epochs: How often the run passes over its data, and at least 1. It is 0 if that was not said.
        shrinkage: A share of each entry that every step removes, whatever its size.
        log_momentum_odds: Raises the momentum that the controller chooses.
        has_own_factors: 0 if the inverse roots are written from outside, as K-FAC's are.
    """

    max_step: Tensor
    weight_decay: Tensor
    chooses_decay: Tensor
    epochs: Tensor
    shrinkage: Tensor
    log_momentum_odds: Tensor
    has_own_factors: Tensor


DEFAULT_SETTINGS = dict.fromkeys(Settings._fields, 0.0) | {"chooses_decay": 1.0, "has_own_factors": 1.0}


class Controls(NamedTuple):
    """What the step is taken with. A rate is the newest gradient's share in a running mean.

    Attributes:
        is_finite: Whether all gradients of the model are. If not, a guard refuses the step.
        is_table: Whether the tensor steps by rows, with no momentum and no whitening.
        scale: Multiplies the gradient.
        decay: The user's, or a head's on one batch, of all entries.
        cautious_decay, table_decay: Helm's own: of the entries that the step moves towards 0, or else of all.
        moments_rate: Of a vector's second moments.
        factors_rate: Of a matrix's factors, or 0 if they skip this gradient.
        refreshes_roots: Whether the factors' inverse roots are taken afresh.
        weight: This step's, in the sums over steps. Rising weights forget the past, and leave idle rows untouched.
        inverse_total_weight: One over the sum of the weights so far.
    """

    is_finite: Tensor
    is_table: Tensor
    scale: Tensor
    step: Tensor
    momentum_rate: Tensor
    lookahead: Tensor
    decay: Tensor
    cautious_decay: Tensor
    table_decay: Tensor
    moments_rate: Tensor
    factors_rate: Tensor
    refreshes_roots: Tensor
    damping: Tensor
    weight: Tensor
    inverse_total_weight: Tensor
