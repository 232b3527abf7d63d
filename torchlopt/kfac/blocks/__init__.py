"""Approximations to one layer's block of the curvature."""

from torchlopt.kfac.blocks.base import Block
from torchlopt.kfac.blocks.eigenvalue_corrected import EKFAC
from torchlopt.kfac.blocks.kronecker import Kronecker, KroneckerReduce
from torchlopt.kfac.blocks.unfactored import Diagonal, Full

__all__ = ["EKFAC", "Block", "Diagonal", "Full", "Kronecker", "KroneckerReduce"]
