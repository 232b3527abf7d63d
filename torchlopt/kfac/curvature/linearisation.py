"""`Linearisation`: the exact curvature of one batch's loss, for the adaptive modes and for `exact_curvature`."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchlopt import _internals
from torchlopt._precision import no_autocast, widen
from torchlopt.kfac.capture.graph import find_upstream
from torchlopt.kfac.losses.probes import Terms


class _UnfusedAttention:
    """A forward pass in here avoids the fused forms of attention, which have no second derivative.

    torch's switch is one for all threads, so the first to enter sets it and the last to leave puts it back.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._switch = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._switch.enter_context(sdpa_kernel(SDPBackend.MATH))
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._switch.close()


TWICE_DIFFERENTIABLE = _UnfusedAttention()


class Linearisation:
    """Products J x with the Jacobian of some losses' outputs. It outlives the graph that it was made from.

    J^T u is linear in u, so its derivative in u along x is J x.
    """

    def __init__(self, losses: Sequence[Terms], params: Mapping[str, Tensor], mode: str) -> None:
        self._losses, self._mode = losses, mode
        params = self._params = {key: param for key, param in params.items() if param.requires_grad}
        self._points = [torch.zeros_like(terms.z, requires_grad=True) for terms in losses]
        edges = [terms.edge for terms in losses]
        nodes = find_upstream(self, edges).nodes
        with torch.enable_grad(), no_autocast(losses[0].z.device), _internals.extra_backward(nodes):
            pulled = torch.autograd.grad(
                edges, list(params.values()), self._points, create_graph=True, allow_unused=True
            )
        self._pulled = dict(zip(params, pulled, strict=True))

    def curvature_between(self, directions: Sequence[Mapping[str, Tensor]]) -> Tensor:
        """The matrix of x_j^T C x_k, on the CPU in float64."""
        images = torch.stack([torch.cat([part.flatten() for part in self._image(each)]) for each in directions])
        return (images @ images.T).cpu().double()

    def multiply(self, direction: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """C x. This alone needs the graph, and uses it up."""
        parts = zip(self._losses, self._image(direction), strict=True)
        vectors = [terms.multiply_factor(self._mode, image) for terms, image in parts]
        edges, params = [terms.edge for terms in self._losses], list(self._params.values())
        found = torch.autograd.grad(edges, params, vectors, allow_unused=True)
        return {key: value for key, value in zip(self._params, found, strict=True) if value is not None}

    def _image(self, direction: Mapping[str, Tensor]) -> list[Tensor]:
        """sqrt(c) S^T J x, for each loss."""
        parts = zip(self._losses, second_derivative(self._pulled, self._points, direction), strict=True)
        return [terms.multiply_factor_transpose(self._mode, widen(jx)) for terms, jx in parts]


def second_derivative(
    grads: Mapping[str, Tensor | None], inputs: Sequence[Tensor], direction: Mapping[str, Tensor]
) -> Sequence[Tensor]:
    """The gradient of the dot product of `grads` and `direction`."""
    varying = {key: grad for key in direction if (grad := grads.get(key)) is not None and grad.requires_grad}
    if not varying:
        return [torch.zeros_like(each) for each in inputs]
    try:
        vectors = [direction[key].to(grad) for key, grad in varying.items()]
        return torch.autograd.grad(list(varying.values()), inputs, vectors, retain_graph=True, materialize_grads=True)
    except RuntimeError as error:
        if not any(words in str(error) for words in ("erivative", "ouble backward", "differentiate twice")):
            raise
        raise RuntimeError(
            "An adaptive learning rate or momentum, like an exact curvature, needs the model's second derivative, and "
            f"this model has none: {error} Run it without torch.compile and cuDNN's RNNs, or give both as numbers."
        ) from None
