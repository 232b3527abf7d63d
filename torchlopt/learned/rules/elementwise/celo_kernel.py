"""Celo's step, with its controller compiled too."""

import torch
from torch import Tensor

from torchlopt.learned.kernels.interface import Binding
from torchlopt.learned.rules.elementwise.kernel import ControlledKernel
from torchlopt.learned.rules.elementwise.passes import CeloController
from torchlopt.learned.rules.layers import pack

_LAYERS = ("linear_1", "linear_2", "rnn/linear", "step_size")


class CeloKernel(ControlledKernel):
    """The compiled controller covers one optimizer with the published settings."""

    def __init__(self, binding: Binding, params: list[Tensor], grads: list[Tensor]) -> None:
        super().__init__(binding, params, grads)
        self._controller = None
        if not binding.particle_axes and binding.rule.lstm_hidden_size <= self._passes.largest_celo:
            prepared, model = self._prepared, self._model
            weights = pack([(prepared[f"rnn_params/{name}/w"], prepared[f"rnn_params/{name}/b"]) for name in _LAYERS])
            shapes = {"loss_mean": (10,), "loss_low": (10,), "lstm": (2 * binding.rule.lstm_hidden_size,)}
            if {key: value.shape for key, value in model.items()} != shapes | {"num_steps": ()}:
                raise ValueError(f"The state does not belong to {binding.rule}. Call this rule's init.")
            gains = torch.empty(len(params), dtype=torch.float32, device=binding.device)
            self._controller = CeloController(
                weights,
                model["loss_mean"],
                model["loss_low"],
                model["lstm"],
                gains,
                model["num_steps"],
                prepared["milestones"],
            )

    def _control(self, loss: Tensor | None, taken: Tensor | bool) -> tuple[Tensor, Tensor]:
        if self._controller is None or loss is None:
            return super()._control(loss, taken)
        self._passes.steer_celo(self._controller, loss)
        return self._prepared["stored"], self._controller.gains
