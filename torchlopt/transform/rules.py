"""SGD and Adam. Their updates are already negated and scaled."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from torchlopt._checks import check_decay, check_not_negative
from torchlopt._precision import wide_zeros_like, widen
from torchlopt._tree import Tree, tree_map
from torchlopt.linalg import safe_sqrt
from torchlopt.transform.base import Transform, in_place_too, picklable
from torchlopt.transform.pieces import Piece


@picklable
def sgd(learning_rate: float, momentum: float | None = None, nesterov: bool = False) -> Transform:
    """Gradient descent, as `torch.optim.SGD`.

        trace <- g + momentum * trace                    (trace starts at 0)
        out    = -learning_rate * trace                  (Nesterov: g + momentum * trace)

    Args:
        learning_rate: The step size.
        momentum: Share of `trace` kept at each step, in [0, 1). With None or 0 there is no state.
        nesterov: Look one step of momentum ahead.
    """
    check_not_negative("learning_rate", learning_rate)
    if momentum is not None:
        check_decay("momentum", momentum)
    if nesterov and not momentum:
        raise ValueError(f"nesterov=True needs a momentum above 0, got {momentum!r}. Try momentum=0.9.")

    def init(params: Tree) -> Tree:
        return {"trace": tree_map(wide_zeros_like, params)} if momentum else {}

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        direction = grads = tree_map(widen, updates)
        if momentum:
            direction = trace = tree_map(lambda g, t: g + momentum * t, grads, state["trace"])
            state = {"trace": trace}
            if nesterov:
                direction = tree_map(lambda g, t: g + momentum * t, grads, trace)
        return tree_map(lambda d: -learning_rate * d, direction), state

    def update_(pieces: Iterable[Piece], state: Tree, params: Tree) -> Iterator[Piece]:
        for piece in pieces:
            if momentum:
                add_momentum_(piece, state["trace"], momentum, nesterov)
            piece.scale_(-learning_rate)
            yield piece

    return in_place_too(Transform(init, update, name="sgd"), update_)


@picklable
def adam(
    learning_rate: float, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8, eps_root: float = 0.0
) -> Transform:
    """Adam (Kingma and Ba 2015), as `torch.optim.Adam`.

        mu <- b1 * mu + (1 - b1) * g                     (both start at 0)
        nu <- b2 * nu + (1 - b2) * g**2
        out = -learning_rate * mu_hat / (sqrt(nu_hat + eps_root) + eps)

    `mu_hat` is `mu / (1 - b1**count)`, and `nu_hat` likewise. Each tensor has its own `count`, so one
    that joins late or rests at times is corrected for the steps that it really took.

    Args:
        learning_rate: The step size.
        b1: Share of `mu` kept at each step, in [0, 1).
        b2: Share of `nu` kept at each step, in [0, 1).
        eps: Added to the root.
        eps_root: Added under the root.
    """
    for name, value in (("learning_rate", learning_rate), ("eps", eps), ("eps_root", eps_root)):
        check_not_negative(name, value)
    check_decay("b1", b1)
    check_decay("b2", b2)

    def init(params: Tree) -> Tree:
        return {
            "count": tree_map(lambda p: torch.zeros((), dtype=torch.int64, device=p.device), params),
            "mu": tree_map(wide_zeros_like, params),
            "nu": tree_map(wide_zeros_like, params),
        }

    def step(count: Tensor, mu: Tensor, nu: Tensor) -> Tensor:
        root = safe_sqrt(nu / share_seen(b2, count, nu.dtype) + eps_root)
        return -learning_rate / share_seen(b1, count, mu.dtype) * mu / (root + eps)

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        grads = tree_map(widen, updates)
        count = tree_map(lambda _, c: c + 1, grads, state["count"])
        mu = tree_map(lambda g, m: b1 * m + (1 - b1) * g, grads, state["mu"])
        nu = tree_map(lambda g, n: b2 * n + (1 - b2) * g.square(), grads, state["nu"])
        return tree_map(step, count, mu, nu), {"count": count, "mu": mu, "nu": nu}

    def step_piece_(piece: Piece, state: Tree) -> None:
        layout, dtype, grads = piece.layout, piece.layout.working_dtype, piece.widened()
        mu, nu = layout.select(state["mu"]), layout.select(state["nu"])
        torch._foreach_lerp_(mu, grads, 1 - b1)
        torch._foreach_mul_(nu, b2)
        torch._foreach_addcmul_(nu, grads, grads, 1 - b2)
        count = layout.column(torch.stack([state["count"][key] for key in layout.keys]) + 1)
        root = piece.assign(nu).div_(share_seen(b2, count, dtype))
        if eps_root:
            root.add_(eps_root)
        root.sqrt_().add_(max(eps, torch.finfo(dtype).tiny ** 0.5))
        torch.div(-learning_rate / share_seen(b1, count, dtype), root, out=root)
        torch._foreach_mul_(piece.tensors, mu)

    def update_(pieces: Iterable[Piece], state: Tree, params: Tree) -> Iterator[Piece]:
        for piece in pieces:
            step_piece_(piece, state)
            yield piece
        torch._foreach_add_(list(state["count"].values()), 1)

    return in_place_too(Transform(init, update, name="adam"), update_)


def add_momentum_(piece: Piece, traces: Tree, decay: float, nesterov: bool) -> None:
    """Add the piece's updates to their decaying sums, and make it the direction that those give."""
    own = piece.layout.select(traces)
    torch._foreach_mul_(own, decay)
    torch._foreach_add_(own, piece.widened())
    if nesterov:
        piece.scratch()
        torch._foreach_add_(piece.tensors, own, alpha=decay)
    else:
        piece.assign(own)


def share_seen(decay: float, count: Tensor, dtype: torch.dtype) -> Tensor:
    """`1 - decay**count`. The plain form loses four of float32's seven digits at a decay of 0.999."""
    return -torch.expm1(count.to(dtype) * (math.log(decay) if decay else -math.inf))
