"""Muon for a whole model. `torch.optim.Muon` takes matrices alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from torchlopt.optim.base import run_closure


class _InFloat32(TorchFunctionMode):
    """torch's Muon orthogonalises in bfloat16, which most CPUs emulate, up to 30 times as slowly."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is torch.Tensor.bfloat16 and args[0].is_cpu else func(*args, **kwargs or {})


class Muon(torch.optim.Optimizer):
    """Muon on hidden matrices and flattened kernels, and AdamW on embeddings, the last matrix and all vectors.

    Muon's update is scaled to the size of AdamW's, so that one `lr` serves both. This baseline cannot be resumed.
    """

    def __init__(self, model: nn.Module, lr: float, momentum: float = 0.95, weight_decay: float = 0.0) -> None:
        params = [param for param in model.parameters() if param.requires_grad]
        super().__init__(params, {"lr": lr})
        embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        hidden = [param for param in params if param.ndim > 1 and param not in embeddings][:-1]
        self._matrices = {param: param.detach().view(len(param), -1) for param in hidden}
        rest = [param for param in params if param not in self._matrices]
        self._parts: list[torch.optim.Optimizer] = [torch.optim.AdamW(rest, lr, weight_decay=weight_decay, fused=True)]
        if hidden:
            matrices = self._matrices.values()
            self._parts.append(torch.optim.Muon(matrices, lr, weight_decay, momentum, adjust_lr_fn="match_rms_adamw"))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step both parts."""
        result = run_closure(closure)
        for param, matrix in self._matrices.items():
            matrix.grad = None if param.grad is None else param.grad.reshape(matrix.shape)
        for part in self._parts:
            part.param_groups[0]["lr"] = self.param_groups[0]["lr"]
        self._parts[0].step()
        with _InFloat32():
            for part in self._parts[1:]:
                part.step()
        return result
