"""K-FAC: the stateless optimizer, its blocks, and the functions that declare losses and layers."""

from torchlopt.kfac.blocks import EKFAC, Diagonal, Full, Kronecker, KroneckerReduce
from torchlopt.kfac.capture.modules import register_layer_type
from torchlopt.kfac.capture.tags import (
    register_conv,
    register_dense,
    register_embedding,
    register_loss,
    register_scale_and_shift,
    register_sigmoid_cross_entropy_loss,
    register_softmax_cross_entropy_loss,
    register_squared_error_loss,
)
from torchlopt.kfac.functional import Optimizer
from torchlopt.kfac.losses.base import Loss

__all__ = [
    "EKFAC",
    "Diagonal",
    "Full",
    "Kronecker",
    "KroneckerReduce",
    "Loss",
    "Optimizer",
    "register_conv",
    "register_dense",
    "register_embedding",
    "register_layer_type",
    "register_loss",
    "register_scale_and_shift",
    "register_sigmoid_cross_entropy_loss",
    "register_softmax_cross_entropy_loss",
    "register_squared_error_loss",
]
