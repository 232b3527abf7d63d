"""Muon for a whole model. `torch.optim.Muon` takes matrices alone."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchlopt._checks import check_positive
from torchlopt._distributed import is_sharded
from torchlopt._stored.baselines import upgrade_muon_state
from torchlopt.learned.layout import stacks_of
from torchlopt.optim.base import run_closure


class _InFloat32(TorchFunctionMode):
    """torch's Muon orthogonalises in bfloat16, which most CPUs emulate, up to 30 times as slowly."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.bfloat16 and args[0].is_cpu and not _is_quicker_in_bfloat16(args[0]):
            return args[0].clone()
        return func(*args, **kwargs or {})


def _is_quicker_in_bfloat16(matrix: Tensor) -> bool:
    """On a small matrix, the call costs more than the arithmetic saves."""
    return min(matrix.shape) >= 128 and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class Muon(torch.optim.Optimizer):
    """Muon on hidden matrices, flattened kernels and each of a stack of experts, and AdamW on the rest.

    Muon's update is scaled to the size of AdamW's, so that one `lr` serves both.

    Args:
        embedding_lr_factor: Multiplies `lr` for the matrices that Muon's authors leave to AdamW: embeddings, the first
            convolution and heads. A head has one output, or is a Hugging Face model's output embedding, or else is the
            last matrix.
        betas: AdamW's.
        decay_vectors: Whether `weight_decay` applies to biases and gains too.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        embedding_lr_factor: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        decay_vectors: bool = True,
    ) -> None:
        check_positive("embedding_lr_factor", embedding_lr_factor)
        params = [param for param in model.parameters() if param.requires_grad]
        # With "fused", a load keeps AdamW's count of steps on the parameter's device.
        super().__init__(params, {"lr": lr, "fused": True})
        outer, stacks = _outer_matrices(model, params), stacks_of(model)
        self._stacks = {param for param in params if param in stacks}
        self._matrices = {
            param: self._views(param, param.detach()) for param in params if param.ndim > 1 and param not in outer
        }
        vectors = [param for param in params if param.ndim < 2]
        groups: list[dict[str, Any]] = [
            {"params": vectors, "factor": 1, "weight_decay": weight_decay * decay_vectors},
            {"params": [each for each in params if each in outer]},
        ]
        groups[1]["factor"] = embedding_lr_factor
        self._adamw = torch.optim.AdamW(groups, lr, betas, weight_decay=weight_decay, fused=True)
        self._muon = None
        if matrices := [matrix for views in self._matrices.values() for matrix in views]:
            self._muon = torch.optim.Muon(matrices, lr, weight_decay, momentum, adjust_lr_fn="match_rms_adamw")

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_stacks", "_matrices", "_adamw", "_muon")}
        return super().__getstate__() | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's."""
        super().load_state_dict(state_dict)
        upgrade_muon_state(self.state, self._matrices)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step both parts. Their state is this optimizer's, so `state_dict` has all of it."""
        result, lr = run_closure(closure), self.param_groups[0]["lr"]
        self._adamw.state = self.state
        for group in self._adamw.param_groups:
            group["lr"] = group["factor"] * lr
        self._adamw.step()
        if self._muon is None:
            return result
        self._muon.param_groups[0]["lr"] = lr
        for param, matrices in self._matrices.items():
            if not (state := self.state[param]):
                state["momentum_buffer"] = torch.zeros_like(param, memory_format=torch.contiguous_format)
            grads = [None] * len(matrices) if param.grad is None else self._views(param, param.grad.contiguous())
            for matrix, grad, buffer in zip(matrices, grads, self._views(param, state["momentum_buffer"]), strict=True):
                matrix.grad, self._muon.state[matrix] = grad, {"momentum_buffer": buffer}
        with _InFloat32():
            self._muon.step()
        return result

    def _views(self, param: Tensor, tensor: Tensor) -> list[Any]:
        """The matrices in `tensor`, which has the shape of `param`."""
        if param in self._stacks and not is_sharded(param):
            return list(tensor.unbind())
        return [tensor if tensor.ndim == 2 else tensor.view(len(tensor), -1)]


def _outer_matrices(model: nn.Module, params: list[nn.Parameter]) -> set[Tensor]:
    outer: set[Tensor] = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    matrices = [param for param in params if param.ndim > 1 and param not in outer]
    convolutions = (each.weight for each in model.modules() if isinstance(each, nn.Conv1d | nn.Conv2d | nn.Conv3d))
    outer |= {*itertools.islice(convolutions, 1), *(matrix for matrix in matrices if len(matrix) == 1)}
    heads = (getattr(module, "get_output_embeddings", lambda: None)() for module in model.modules())
    if (head := next((each for each in heads if each is not None), None)) is not None:
        return outer | {head.weight}
    return outer | {*matrices[-1:]}
