"""K-FAC: the stateless optimizer, the curvature as an object, blocks, and the declaration of losses and layers."""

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
from torchlopt.kfac.fitted.exact import ExactCurvature, exact_curvature
from torchlopt.kfac.fitted.fit import fit_curvature
from torchlopt.kfac.fitted.matrix import FittedCurvature
from torchlopt.kfac.functional import Optimizer
from torchlopt.kfac.losses.base import Loss
from torchlopt.kfac.preconditioner import Preconditioner

__all__ = [
    "EKFAC",
    "Diagonal",
    "ExactCurvature",
    "FittedCurvature",
    "Full",
    "Kronecker",
    "KroneckerReduce",
    "Loss",
    "Optimizer",
    "Preconditioner",
    "exact_curvature",
    "fit_curvature",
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
