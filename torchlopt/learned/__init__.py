"""Learned rules, their weight files, and the optimizer that runs them."""

from torchlopt.learned.celo2 import Celo2
from torchlopt.learned.files import save
from torchlopt.learned.helm import Helm
from torchlopt.learned.history import GradGram, Linear, LinearDx
from torchlopt.learned.hyperparameters import (
    AggMo,
    LearnableAdam,
    LearnableSGD,
    LearnableSGDM,
    LearnableSGDWD,
    Momentum,
)
from torchlopt.learned.importers import load
from torchlopt.learned.mlp import MLP, AdafacMLP
from torchlopt.learned.nn_adam import NNAdam
from torchlopt.learned.recurrent import CWRNN, LDS
from torchlopt.learned.rnn_mlp import RNNMLP
from torchlopt.learned.rule import Rule
from torchlopt.learned.teaching import LSTMController, PerParamMLP
from torchlopt.learned.velo import Celo, VeLO

__all__ = [
    "CWRNN",
    "LDS",
    "MLP",
    "RNNMLP",
    "AdafacMLP",
    "AggMo",
    "Celo",
    "Celo2",
    "GradGram",
    "Helm",
    "LSTMController",
    "LearnableAdam",
    "LearnableSGD",
    "LearnableSGDM",
    "LearnableSGDWD",
    "Linear",
    "LinearDx",
    "Momentum",
    "NNAdam",
    "PerParamMLP",
    "Rule",
    "VeLO",
    "load",
    "save",
]
