"""Celo's fused step, with its controller in the CPU kernel too where that serves."""

import torch
from torch import Tensor

from torchlopt._tree import Tree
from torchlopt.learned.rule import Theta
from torchlopt.learned.rules.elementwise.cpu import CPUPasses
from torchlopt.learned.rules.elementwise.fused import FusedStep, Row
from torchlopt.learned.rules.elementwise.passes import Passes
from torchlopt.learned.rules.elementwise.steering import Steering
from torchlopt.learned.rules.layers import pack

_LAYERS = ("linear_1", "linear_2", "rnn/linear", "step_size")


class FusedCelo(FusedStep):
    """The kernel's controller covers one optimizer with the published settings, and any sizes."""

    def _steering(
        self, prepared: Theta, passes: Passes, rows: list[Row], state: Tree, loss: Tensor | None, taken: Tensor | bool
    ) -> Steering:
        rule, model = self._rule, state["model"]
        is_published = rule.param_inits == 1 and rule.train_phase == 2 and not rule.use_bugged_next_lstm_state
        if self._particle_axes or not is_published or not isinstance(passes, CPUPasses) or loss is None:
            return super()._steering(prepared, passes, rows, state, loss, taken)
        if "controller" not in prepared:
            layers = [(prepared[f"rnn_params/{name}/w"], prepared[f"rnn_params/{name}/b"]) for name in _LAYERS]
            prepared["controller"] = pack(layers)
        stepped = {
            key: model[key].to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
            for key in ("loss_mean", "loss_low", "lstm")
        }
        if [value.shape for value in stepped.values()] != [(10,), (10,), (2 * rule.lstm_hidden_size,)]:
            raise ValueError(f"The state does not belong to {rule}. Call this rule's init.")
        counts = rule.lstm_hidden_size, int(state["count"]), rule.use_bugged_loss_features
        numbers = float(model["num_steps"]), float(loss.float()), rule.step_mult
        gains = passes.steer_celo([prepared["controller"], *stepped.values()], counts, numbers)
        return Steering(prepared["stored"], gains, model | stepped, {})
