"""Small runs of the stateless interfaces: meta-training and K-FAC. Stored pickles name this module's functions."""

from functools import partial

import torch
from torch import nn

import torchlopt
from tests.release.runs import RULES, filled, pattern, theta_of
from torchlopt import kfac, meta, tasks

OUTER_STEPS_BEFORE, OUTER_STEPS_AFTER = 2, 2
CONFIG = {"seed": 0}

_LENGTHS = meta.LogUniformLengthSchedule(5, 7)
_WHOLE = meta.ConstantTruncationSchedule(3)
# Each has its own rule, since a checkpoint names the entries of the rule's state. A wide std keeps rounding small.
ESTIMATORS = {
    "pes": ("helm", _LENGTHS, partial(meta.TruncatedPES, trunc_length=2, std=0.1)),
    "pes_velo": ("velo", _LENGTHS, partial(meta.TruncatedPES, trunc_length=2, std=0.1)),
    "es_single": ("rnn_mlp", _LENGTHS, partial(meta.ESSingle, trunc_length=2, std=0.1)),
    "noise_reuse_es": ("celo2", _LENGTHS, partial(meta.NoiseReuseES, trunc_length=2, std=0.1)),
    "truncated_es": ("adafac_mlp", _LENGTHS, partial(meta.TruncatedES, unroll_length=2, std=0.1)),
    "truncated_grad": ("mlp", _LENGTHS, partial(meta.TruncatedGrad, unroll_length=2)),
    "full_es": ("learnable_sgdm", None, partial(meta.FullES, truncation_schedule=_WHOLE, std=0.1)),
    "full_grad": ("learnable_adam", None, partial(meta.FullGrad, truncation_schedule=_WHOLE)),
}


def key():
    return torch.Generator().manual_seed(0)


def _table():
    inputs = pattern((16, 3), 1)
    return inputs, inputs[:, :2] - inputs[:, 1:]


def learner(name, replay=False):
    rule_name, lengths, estimator = ESTIMATORS[name]
    rule = RULES[rule_name]
    task = tasks.ModuleTask(filled(nn.Linear(3, 2), 0.5), nn.MSELoss(), _table(), batch_size=4)
    family = tasks.single_task_to_family(task)
    if name == "truncated_es":
        family = tasks.ReparamWeightsFamily(family, "tensor", (0.5, 2.0))
    lengths = lengths or meta.NeverEndingTruncationSchedule()
    step = meta.VectorizedLOptTruncatedStep(family, rule, lengths, num_tasks=2, replay=replay)
    # A large eps, or Adam would turn the rounding in a tiny meta-gradient into a full step.
    return meta.SingleMachineGradientLearner(StoredWeights(rule), [estimator(step)], torchlopt.adam(0.1, eps=0.1))


class StoredWeights:
    """Starts meta-training from the rule's stored weights."""

    def __init__(self, rule):
        self.rule = rule

    def init(self, key):
        return theta_of(self.rule)


def outer_steps(learner, state, count):
    for _ in range(count):
        state, *_ = learner.update(state, key())
    return state


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def squared_error(params, batch):
    inputs, targets = batch
    outputs = nn.functional.linear(inputs, params["weight"], params["bias"])
    kfac.register_squared_error_loss(outputs, targets)
    return (outputs - targets).square().sum(1).mean()


def stateless_kfac():
    """An optimizer, its parameters and its state."""
    optimizer = kfac.Optimizer(squared_error, 0.01, num_burnin_steps=1, inverse_update_period=2)
    params = {"weight": pattern((2, 3), 2), "bias": pattern((2,), 3)}
    return optimizer, params, optimizer.init(params, _table())


def kfac_steps(optimizer, params, state):
    for _ in range(3):
        params, state, _ = optimizer.step(params, state, _table(), learning_rate=0.1, momentum=0.5, damping=0.1)
    return optimizer, params, state
