"""Helm's second design, which finds its own step and needs no run length."""

from torchlopt.learned.rules.helm2.rule import Helm2

__all__ = ["Helm2"]
