"""EKFAC (George et al. 2018)."""

import torch
from torch import Tensor

from torchlopt.kfac.blocks.base import BlockState, Shapes
from torchlopt.kfac.blocks.kronecker import Kronecker
from torchlopt.kfac.capture.layer_grads import LayerGrads


class EKFAC(Kronecker):
    """The Kronecker factors' eigenvectors, with the block's own diagonal in that basis as eigenvalues.

    That diagonal is a moving average which restarts whenever the basis changes. The basis is known only in the step,
    so each layer's inputs and output gradients are kept until then.
    """

    def init(self, dtype: torch.dtype, device: torch.device) -> BlockState:
        return super().init(dtype, device) | {"scales_weight": 0.0}

    def state_shapes(self) -> Shapes:
        return super().state_shapes() | {"scales": self.layer.shape}

    def measure_scales(self, state: BlockState, grads: LayerGrads) -> Tensor:
        """One probe's share of the diagonal."""
        return grads.squared_gradients([state.get(f"{side}_vectors") for side in self.layer.sides])

    def multiply(self, state: BlockState, matrices: Tensor) -> Tensor:
        return self._eigenbasis(state).multiply(matrices, lambda values: values)

    @property
    def _in_eigenbasis(self) -> bool:
        return True
