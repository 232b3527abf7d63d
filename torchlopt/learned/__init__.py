"""Learned rules, their weight files, and the optimizer that runs them."""

from torchlopt.learned.files import load, save
from torchlopt.learned.mlp import MLP, AdafacMLP
from torchlopt.learned.rule import Rule

__all__ = ["MLP", "AdafacMLP", "Rule", "load", "save"]
