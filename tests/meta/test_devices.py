"""Devices that lack float64 or CUDA's interface, and torch's flags for precision."""

import pytest
import torch
from torch import nn

from tests.helpers import assert_same, seeded
from tests.meta.problems import estimates, lopt_step, regression
from tests.meta.test_lopt_step import SGD, Sequence
from torchlopt import meta
from torchlopt._precision import flushing_denormals
from torchlopt._random import global_generator


class NoFloat64(torch.Tensor):
    """As on MPS: it cannot be widened until `cpu()` has moved it."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result.as_subclass(torch.Tensor) if func is torch.Tensor.cpu else result


class RefuseFloat64(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        assert not (args and isinstance(args[0], NoFloat64) and getattr(result, "dtype", None) == torch.float64)
        return result


def test_metrics_leave_the_device_before_they_are_widened():
    values = [{"mean||loss": torch.tensor(value).as_subclass(NoFloat64)} for value in (1.0, 2.0)]
    with RefuseFloat64():
        assert float(meta.merge_metrics(values, seeded())["mean||loss"]) == 1.5


def test_mps_has_a_global_generator(monkeypatch):
    monkeypatch.setattr(torch.mps, "_default_mps_generator", key := seeded())
    assert global_generator(torch.device("mps")) is key


@pytest.mark.parametrize("flags", [torch.backends.cudnn.conv, torch.backends.cudnn.rnn], ids=["conv", "rnn"])
def test_a_recurrent_task_runs_under_the_flags_for_precision_and_keeps_them(flags):
    def gradient():
        step = lopt_step(regression(lambda: Sequence(nn.LSTM(2, 2, batch_first=True))), SGD, replay=False)
        return estimates(meta.TruncatedES(step, 1), SGD.init(seeded()), 1)[0][0].grad

    expected, before = gradient(), flags.fp32_precision
    flags.fp32_precision = "ieee"
    try:
        assert_same(gradient(), expected)
        assert (flags.fp32_precision, torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled) == (
            "ieee",
            True,
            True,
        )
    finally:
        flags.fp32_precision = before


def test_flushing_denormals_restores_either_setting():
    tiny = torch.tensor(1e-30)
    with flushing_denormals():
        with flushing_denormals():
            assert tiny * 1e-10 == 0
        assert tiny * 1e-10 == 0
    assert tiny * 1e-10 > 0
