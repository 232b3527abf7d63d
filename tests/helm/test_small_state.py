"""A momentum in int8 or bfloat16, narrow factors, and the budget that chooses them."""

import copy
import math
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import torchlopt
from benchmarks import footprint
from tests.helm.backends import THETA, backend_fixture
from tests.helm.test_rule import dense_inverse_root, without_feedback
from tests.helpers import HELM2, assert_same, randn
from tests.hosts.test_helm_shards import run_on_ranks
from torchlopt import _cuda_graph
from torchlopt._tree import tree_map
from torchlopt.learned.helm import budget, whitening
from torchlopt.learned.helm.geometry import Packing
from torchlopt.learned.kernels import check
from torchlopt.learned.kernels.interface import Sample

backend = backend_fixture("CPUHelm", "TorchHelm", "TritonHelm")
DTYPES = torch.float32, torch.bfloat16, torch.int8
SHAPES = [(20, 136), (20, 136), (200, 5), (2, 33, 32), (7,)]


def helm(fused=True, **options):
    params = [nn.Parameter(randn(*shape, seed=seed).float() / 10) for seed, shape in enumerate(SHAPES)]
    return params, torchlopt.Helm(params, 50, fused=fused, **options)


def take_steps(params, optimizer, steps):
    for step in steps:
        for place, param in enumerate(params):
            param.grad = (randn(*param.shape, seed=place) + randn(*param.shape, seed=9 * step + place + 9)).float()
        optimizer.step()


def momentum_of(optimizer, param):
    state = optimizer.state[param]
    scales = state.get("tensors/momentum_scales", torch.ones(1, 1, 2)).repeat_interleave(128, -1)
    return (state["tensors/momentum"] * scales[..., : param.shape[-1]]).view(param.shape)


@pytest.mark.parametrize("packing", [Packing(torch.int8, 2, 64), Packing(torch.bfloat16, 16, 4)])
def test_each_kernel_follows_the_rule(backend, packing):
    shapes = {(136, 152): torch.float32, (530, 8): torch.float32, (7, 45): torch.bfloat16, (2, 40, 33): torch.float32}
    samples = [Sample(shape, dtype, dtype, packing=packing) for shape, dtype in shapes.items()]
    kind = HELM2._kernel({"CPUHelm": "cpu", "TorchHelm": "torch", "TritonHelm": "triton"}[backend.name])
    assert check.largest_error(kind, HELM2, THETA, samples, torch.device(backend.device)) < 0.004 + backend.tolerance


def test_narrow_factors_are_the_inverse_roots_of_their_own_blocks():
    transform, param = HELM2.opt_fn(without_feedback()[1]), randn(12, 140)
    grad = randn(12, 3) @ randn(3, 140, seed=1) + randn(12, 140, seed=2)
    grad /= grad.abs().mean()
    state = transform.update(grad, transform.init(param, packing=Packing(None, 8, 16)), param)[1]["tensors"]
    left, right = (
        dense_inverse_root(torch.block_diag(*(rows @ rows.T for rows in side.split(width))), 0.003)
        for side, width in ((grad, 8), (grad.T, 16))
    )
    found, expected = whitening.whiten(state["left"][1], state["right"][1], param[None])[0], left @ param @ right
    assert (state["left"].shape[-1], state["right"].shape[-1]) == (8, 16)
    assert (found - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_entries_below_the_momentums_resolution_add_up(dtype):
    # Rounded to the nearest, the small entries would stay 0 in int8. Under draws that follow a pattern they fall short.
    grad, sums = torch.full((16, 32), 0.002).index_fill_(1, torch.tensor([0]), 1), {dtype: 0, torch.float32: 0}
    for each in sums:
        optimizer = torchlopt.Helm([param := nn.Parameter(torch.ones(16, 32))], momentum_dtype=each)
        param.grad = grad
        for _ in range(1500):
            optimizer.step()
            sums[each] += momentum_of(optimizer, param)[:, 1:].mean().item()
        assert optimizer.state[param]["tensors/momentum"].dtype is each
    assert abs(sums[dtype] / sums[torch.float32] - 1) < (0.04 if dtype is torch.int8 else 0.001)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_resumed_run_repeats_and_keeps_its_dtype_untold(dtype, fused):
    params, optimizer = helm(fused, momentum_dtype=dtype)
    take_steps(params, optimizer, range(3))
    unpickled, (others, resumed) = pickle.loads(pickle.dumps((params, optimizer))), helm(fused)
    torch._foreach_copy_([each.detach() for each in others], [each.detach() for each in params])
    resumed.load_state_dict(optimizer.state_dict())
    for run in ((params, optimizer), (others, resumed), unpickled):
        take_steps(*run, range(3, 6))
    assert_same((others, unpickled[0]), (params, params))


@pytest.mark.parametrize(("saved", "wanted"), [(DTYPES[0], DTYPES[2]), (DTYPES[2], DTYPES[1]), (DTYPES[2], DTYPES[0])])
def test_a_loaded_momentum_is_converted_to_the_dtype_that_was_asked_for(saved, wanted):
    (params, optimizer), (others, resumed) = helm(momentum_dtype=saved), helm(momentum_dtype=wanted)
    take_steps(params, optimizer, range(3))
    resumed.load_state_dict(optimizer.state_dict())
    found, expected = momentum_of(resumed, others[0]), momentum_of(optimizer, params[0])
    assert resumed.state[others[0]]["tensors/momentum"].dtype is wanted
    assert (found - expected).abs().max() <= expected.abs().max() / 250
    take_steps(others, resumed, [3])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_never_reads_int8_as_a_float_momentum(tmp_path):
    runs = helm(momentum_dtype=torch.int8), helm()
    for run in runs:
        take_steps(*run, [0])
    dcp.save({"state": runs[0][1].state_dict()["state"]}, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        dcp.load({"state": runs[1][1].state_dict()["state"]}, checkpoint_id=tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_whole_state_of_adapters_opens_whole_where_a_new_one_would_be_narrow(tmp_path, monkeypatch):
    def stepped(**options):
        optimizer = torchlopt.Helm(params := [nn.Parameter(randn(4, 512).float())], **options)
        take_steps(params, optimizer, [0])
        return optimizer

    saved = stepped().state_dict()
    dcp.save({"state": saved["state"]}, checkpoint_id=tmp_path)
    monkeypatch.setattr(budget, "FREE_BYTES", 0)
    narrow, whole = stepped(), stepped(momentum_dtype=torch.float32, lr=2.0)
    assert narrow.state_dict()["state"][0]["tensors/right"].shape[-1] < saved["state"][0]["tensors/right"].shape[-1]
    narrow.load_state_dict(saved)
    dcp.load(loaded := {"state": tree_map(torch.zeros_like, whole.state_dict()["state"])}, checkpoint_id=tmp_path)
    assert_same([narrow.state_dict()["state"], loaded["state"]], [saved["state"]] * 2)


@pytest.mark.filterwarnings("ignore:.*skipped a step")
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_step_that_a_device_refuses_changes_no_bit(dtype, monkeypatch):
    monkeypatch.setattr(_cuda_graph, "may_read", lambda device: False)
    params, optimizer = helm(False, momentum_dtype=dtype)
    take_steps(params, optimizer, range(2))
    before = copy.deepcopy((params, optimizer.state_dict()))
    params[0].grad[0, 0] = math.inf
    optimizer.step()
    assert_same((params, optimizer.state_dict()), before)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("case", footprint.STATE_CASES)
def test_the_default_state_is_no_larger_than_adamws(case, dtype):
    assert footprint.state_bytes(footprint.STATE_CASES[case], dtype) <= 2 * dtype.itemsize


def test_the_state_is_narrowed_only_where_it_must_be():
    for shapes in ([(4096, 4096)], [(8, 4096)]):
        assert footprint.state_bytes(shapes) == footprint.state_bytes(shapes, None, torch.float32)
    adapters = [(8, 40960), (40960, 8)] * 2
    assert footprint.state_bytes(adapters, None, torch.float32) > 16 > 8 > footprint.state_bytes(adapters)


@pytest.mark.slow
def test_a_7b_llama_takes_under_1_6_bytes_a_parameter_in_int8():
    assert 1 < footprint.state_bytes(footprint.STATE_CASES["Llama 7B"], torch.bfloat16, torch.int8) <= 1.6


@pytest.mark.parametrize("dtype", [torch.float16, "int8"])
def test_another_dtype_is_refused(dtype):
    with pytest.raises(ValueError, match=r"momentum_dtype must be torch\.int8"):
        helm(momentum_dtype=dtype)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the ranks run Triton's interpreter")
def test_shards_equal_one_process_and_add_up_the_factors_only_when_they_are_due(tmp_path):
    due, not_due = run_on_ranks(3, "packed_shards", tmp_path)
    assert not_due < 256 < 4096 < due
