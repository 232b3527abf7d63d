"""The default method: its formula, and what a GPU needs of its step."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import assert_same, randn, small_model, snapshot
from tests.kfac.forms import Apply, built, close
from tests.kfac.test_drop_in import batch, plain_pass, train
from tests.optim.recorder import Ledger, Recording, pretend_to_capture, tensors_in
from torchlopt import KFAC, Helm, MultiSteps, kfac
from torchlopt.kfac.curvature import estimator
from torchlopt.kfac.methods import METHODS
from torchlopt.kfac.methods.normalized import damping as damped
from torchlopt.learned.kernels import dispatch


def damped_inverse(factor, damping, piece=None):
    """Of its blocks of 128, each at a mean eigenvalue of 1. Only entries within one `piece` count."""
    pieces = torch.arange(len(factor)) // (piece or len(factor))
    factor = factor * (pieces[:, None] == pieces)
    blocks = [factor[at : at + 128, at : at + 128] for at in range(0, len(factor), 128)]
    shifts = [damping(len(each)) * torch.eye(len(each), dtype=factor.dtype) for each in blocks]
    units = (each / each.diagonal().mean() for each in blocks)
    return torch.block_diag(*map(torch.linalg.inv, map(torch.add, units, shifts)))


def assert_along(step, direction):
    """In each tile, up to a size that all share."""
    rows = [[tile / tile.square().mean().sqrt() for tile in row.split(128, 1)] for row in direction.split(128)]
    expected = torch.cat([torch.cat(row, 1) for row in rows]).clamp(-5, 5)
    close(step / step.norm(), -expected / expected.norm(), 1e-7)


class Turned(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(inputs, outputs) / 4), nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize(("size", "piece"), [(70, 70), (144, 144), (256, 128), (196, 98), (150, 1)])
def test_a_step_is_along_the_natural_gradient_of_diagonal_blocks(is_turned, size, piece, monkeypatch):
    types = {Turned: kfac.capture.modules.LayerType("dense", transposed=True)}
    monkeypatch.setattr(kfac.capture.modules, "_BUILT_IN", kfac.capture.modules._BUILT_IN | types)
    model = built(lambda: nn.Sequential((Turned if is_turned else nn.Linear)(size, size), nn.Linear(size, 3)))
    layer, head, x = model[0], model[1].weight.detach().clone(), randn(40, size) + 1
    start, largest = layer.weight.detach().clone(), 4096 if piece > 1 else 100
    optimizer = KFAC(model, loss="mse", estimation_mode="ggn_exact", weight_decay=0.0, max_factor_size=largest)
    model(x).sub(randn(40, 3, seed=1)).square().mean().backward()
    optimizer.step()
    # The loss has 120 terms.
    left = damped_inverse(head.T @ head, lambda width: 0.11 + 3 * width / 121, piece)
    right = damped_inverse(x.T @ x, lambda _: 0.11, piece)
    left, right = (right, left) if is_turned else (left, right)
    assert_along(layer.weight - start, left @ layer.weight.grad @ right)


@pytest.mark.parametrize("is_stack", [False, True])
def test_the_layers_within_one_parameter_have_their_own_factors(is_stack):
    def experts(self, x):
        return torch.bmm(x, self.weight.mT)

    def attention(self, x):
        return self.attention(*x[:, None].transpose(1, 2), need_weights=False)[0]

    def make():
        if is_stack:
            return Apply(experts, weight=nn.Parameter(torch.randn(3, 70, 70)))
        return Apply(attention, attention=nn.MultiheadAttention(70, 1, bias=False))

    model, x = built(make), randn(3, 20, 70) + torch.arange(3.0)[:, None, None]
    start, weight = next(model.parameters()).detach().clone(), next(model.parameters())
    optimizer = KFAC(model, loss="mse", weight_decay=0.0)
    model(x).sub(1).square().mean().backward()
    optimizer.step()
    inputs, outputs = (
        [own[0] for key, own in optimizer.state[weight].items() if key.endswith(f"/{name}")] for name in "AG"
    )
    close(*(F.normalize(each.flatten(1)) for each in (torch.stack(inputs), x.mT @ x)))
    terms = model(x).numel()
    pairs = zip(outputs, inputs, strict=False) if is_stack else [(torch.block_diag(*outputs), sum(inputs))]
    for (output, input), step, grad in zip(
        pairs, *(each.view(-1, *each.shape[-2:]) for each in (weight - start, weight.grad)), strict=False
    ):
        left = damped_inverse(output, lambda width: 0.11 + 3 * width / (terms + 1))
        assert_along(step, left @ grad @ damped_inverse(input, lambda _: 0.11))


@pytest.mark.filterwarnings("ignore:.*generic blocks")
@pytest.mark.parametrize("settings", [{}, {"epochs": 4}, {"lr": 1e-3, "weight_decay": 0.1}])
def test_all_else_steps_as_under_helm(settings):
    def make():
        parts = {"table": nn.Embedding(9, 6), "norm": nn.LayerNorm(6), "unknown": nn.Parameter(torch.randn(6, 3))}
        return Apply(lambda self, x: self.norm(self.table(x)) @ self.unknown, **parts)

    models = [built(make) for _ in range(2)]
    for model, kind in zip(models, (KFAC, Helm), strict=True):
        optimizer = kind(model, num_steps=12, **settings)
        for step in range(12):
            if step == 8:
                optimizer.finish_in(6)
            optimizer.zero_grad()
            F.cross_entropy(model(tokens := (torch.arange(5) + step) % 9), tokens % 3).backward()
            optimizer.step()
    close(*(model.state_dict() for model in models), 1e-12)


def test_the_adapters_of_a_frozen_model_take_shorter_steps():
    def first_step(frozen):
        model = built(lambda: Apply(lambda self, x: self.layer(x.double()), layer=nn.Linear(5, 3)))
        model.rest, start = nn.Parameter(torch.zeros(frozen), requires_grad=False), model.layer.weight.detach().clone()
        return train(model, KFAC(model), steps=range(1))[0]["layer.weight"] - start

    close(first_step(1000), 0.6 * first_step(1))


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.slow)])
def test_each_of_helms_kernels_takes_the_same_steps(backend, monkeypatch):
    if backend == "triton":
        pytest.importorskip("triton", reason="pip install --no-deps triton")
    x, y, results = randn(16, 20).float(), randn(16, 3, seed=1).float(), []
    for _ in range(2):
        model = built(lambda: nn.Sequential(nn.Linear(20, 40), nn.Tanh(), nn.Linear(40, 3))).float()
        optimizer = KFAC(model, loss="mse", num_steps=9, weight_decay=0.1, decoupled_weight_decay=True)
        for _ in range(5):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
        results.append(model.state_dict())
        monkeypatch.setattr(dispatch, "_compiled_backend", lambda *_: backend)
    close(*results, 1e-4)


def test_a_resumed_run_follows_a_new_length_and_warns_past_its_end():
    saved = train(model := small_model(), KFAC(model, num_steps=100))[1]
    (optimizer := KFAC(model, num_steps=6)).load_state_dict(saved)
    train(model, optimizer, steps=range(2))
    with pytest.warns(UserWarning, match="passed the 6 steps.*finish_in"):
        train(model, optimizer, steps=range(1))


def test_weights_that_are_loaded_after_the_state_was_made_decide_the_steps():
    model, fresh = small_model(), small_model()
    optimizer = KFAC(model, 0.0)
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
        param.data *= 100
    optimizer.step()
    model.load_state_dict(fresh.state_dict())
    optimizer.param_groups[0].update(lr=0.1, highest_lr=0.1)
    assert optimizer.state
    assert_same(train(model, optimizer)[0], train(fresh, KFAC(fresh))[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"num_steps": 0}, "num_steps"), ({"epochs": -1}, "epochs"), ({"num_steps": 9, "method": "classic"}, "scheduler")],
)
def test_a_plan_that_it_cannot_follow_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        KFAC(small_model(), **settings)


def test_the_summary_gives_the_memory_of_the_state():
    model = built(lambda: nn.Sequential(nn.Linear(5, 200), nn.LayerNorm(200), nn.Linear(200, 3)))
    saved = train(model, optimizer := KFAC(model))[1]
    assert optimizer.summary().endswith(f"{sum(each.nbytes for each in tensors_in(saved['state'])) / 1e6:.1f} MB")


def test_it_converges_with_no_scheduler_where_there_is_no_noise():
    model, x = built(lambda: nn.Linear(5, 3)), randn(16, 5)
    optimizer = KFAC(model, loss="mse", num_steps=400)
    for _ in range(400):
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), x[:, :3] / 2)).backward()
        optimizer.step()
    assert loss < 1e-8


def test_a_sample_of_the_rows_gives_nearly_the_factors_of_all(monkeypatch):
    factors = []
    for rows in (10**6, 1500):
        monkeypatch.setattr(estimator, "SAMPLED_ROWS", rows)
        model = built(lambda: nn.Sequential(nn.Conv1d(2, 3, 3), nn.Tanh(), nn.Linear(6, 2)))
        optimizer = KFAC(model, loss="mse")
        model(randn(2000, 2, 8)).square().mean().backward()
        optimizer.step()
        factors.append(tensors_in(optimizer.curvature().factors))
    for whole, sample in zip(*factors, strict=True):
        assert 0 < (sample - whole).norm() < 0.15 * whole.norm()


@pytest.mark.parametrize("step", [0, 5])
def test_one_huge_gradient_does_not_hold_the_direction(step):
    model, x = built(lambda: nn.Linear(5, 3)), randn(16, 5)
    optimizer = KFAC(model, loss="mse")
    for number in range(120):
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), x[:, :3] / 2 + 1e9 * (number == step))).backward()
        optimizer.step()
    assert loss < 1e-3


@pytest.mark.parametrize("method", METHODS)
def test_decoupled_decay_removes_adamws_share(method):
    start, results = small_model(dtype=torch.float64).state_dict(), []
    for decay in (0.0, 0.2):
        model = small_model(dtype=torch.float64)
        optimizer = KFAC(model, weight_decay=decay, decoupled_weight_decay=True, method=method)
        results.append(train(model, optimizer, steps=range(1))[0])
    close(results[1], {name: value - 0.1 * 0.2 * start[name] for name, value in results[0].items()})


@pytest.mark.parametrize("wrap", [lambda inner: inner, lambda inner: MultiSteps(inner, 3)])
@pytest.mark.parametrize(("saved_method", "other"), list(itertools.permutations(METHODS)))
def test_a_load_brings_its_method_unless_one_was_chosen(wrap, saved_method, other):
    model, resumed = (small_model(dtype=torch.float64) for _ in range(2))
    optimizer, second = wrap(KFAC(model, method=saved_method)), wrap(KFAC(resumed))
    saved = train(model, optimizer)
    damaged = copy.deepcopy(saved[1])
    damaged["state"][0]["A"] = torch.ones(1)
    before = snapshot(resumed, second)
    with pytest.raises(ValueError, match="another model"):
        second.load_state_dict(damaged)
    assert_same(snapshot(resumed, second), before)
    resumed.load_state_dict(saved[0])
    second.load_state_dict(saved[1])
    assert_same(train(resumed, second, steps=range(4, 12)), train(model, optimizer, steps=range(4, 12)))
    with pytest.raises(ValueError, match=r"saved by the rule|another model"):
        wrap(KFAC(resumed, method=other)).load_state_dict(saved[1])


def stack_of(depth):
    return built(lambda: nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.LayerNorm(5)) for _ in range(depth))))


def test_the_inversions_are_spread_evenly_over_their_period(monkeypatch):
    model, counts, invert = stack_of(8), [], damped.inverse_or_nan
    optimizer = KFAC(model, curvature_update_period=2, inverse_update_period=8)
    train(model, optimizer, steps=range(1))
    monkeypatch.setattr(damped, "inverse_or_nan", lambda matrices: counts.append(len(matrices)) or invert(matrices))
    by_step = []
    for step in range(1, 9):
        train(model, optimizer, steps=[step])
        by_step.append(sum(counts))
        counts.clear()
    assert (sum(by_step), by_step[::2]) == (16, [0] * 4)
    assert max(by_step) <= 6


def test_a_failed_inversion_keeps_the_last_inverse(monkeypatch):
    optimizer = KFAC(model := small_model())
    before = train(model, optimizer, steps=range(1))[1]["state"][0]["tensors/right"][1]
    monkeypatch.setattr(damped, "inverse_or_nan", lambda matrices: matrices * math.nan)
    with pytest.warns(UserWarning, match="keeps its last inverse"):
        assert_same(train(model, optimizer, steps=range(1, 2))[1]["state"][0]["tensors/right"][1], before)


class Reads(Ledger):
    """Counts reads of a value too."""

    reads = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.reads += func is torch.ops.aten._local_scalar_dense.default
        return super().__torch_dispatch__(func, types, args, kwargs)


def test_a_step_reads_at_most_twice_and_its_operations_do_not_grow_with_the_depth():
    operations, x, y = [], batch()[0].float(), batch()[1]
    for depth in (2, 6):
        model = stack_of(depth).float()
        optimizer, reads = KFAC(model, curvature_update_period=2, inverse_update_period=2), []
        train(model, optimizer, lambda own, *_: plain_pass(own, None, x, y), range(2))
        addresses = [tensor.data_ptr() for tensor in tensors_in(optimizer.state_dict())]
        for _ in range(2):
            with Reads() as whole:
                optimizer.zero_grad()
                plain_pass(model, optimizer, x, y)
                with Ledger() as own:
                    optimizer.step(loss=torch.ones(()))
            reads.append(whole.reads)
        operations.append(own.operations)
        assert reads == [2, 0]
        assert addresses == [tensor.data_ptr() for tensor in tensors_in(optimizer.state_dict())]
    assert operations[0] == operations[1] < 110


@pytest.mark.filterwarnings("ignore:K-FAC skipped")
@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "decoupled_weight_decay": True}])
def test_replays_equal_eager_steps_through_a_change_of_lr_and_a_nan(options, device):
    (x, y), loops = (each.to(device) for each in batch()), []
    for _ in range(2):
        model = small_model(dtype=torch.float64).to(device)
        optimizer = KFAC(
            model, torch.tensor(0.1, device=device), curvature_update_period=99, inverse_update_period=99, **options
        )

        def run(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            plain_pass(model, optimizer, x, y)
            optimizer.step()

        run(), run()
        loops.append((model, optimizer, run))
    graph = torch.cuda.CUDAGraph() if device.type == "cuda" else Recording()
    capturing = torch.cuda.graph(graph) if device.type == "cuda" else graph
    with pytest.warns(UserWarning, match="does not measure"), pretend_to_capture(), capturing:
        loops[1][2]()
    loops[1][0].load_state_dict(loops[0][0].state_dict())
    loops[1][1].load_state_dict(loops[0][1].state_dict())
    for step in range(4):
        x.copy_(batch(step)[0] * (math.nan if step == 1 else 1))
        for (_, optimizer, _), run in zip(loops, (loops[0][2], graph.replay), strict=True):
            optimizer.param_groups[0]["lr"].fill_(0.1 / (1 + step))
            run()
    close(*(model.state_dict() for model, _, _ in loops), 1e-7)
    assert [optimizer.skipped_steps for _, optimizer, _ in loops] == [1, 1]
    model, optimizer, run = loops[1]
    weight = optimizer.state[model[0].weight]["weight"]
    run()
    assert optimizer.state[model[0].weight]["weight"] > weight


@pytest.mark.parametrize(("options", "steps", "message"), [({}, 0, "allocate"), ({"method": "classic"}, 2, "classic")])
def test_what_a_replay_would_get_wrong_is_refused(options, steps, message):
    optimizer = KFAC(model := small_model(), **options)
    train(model, optimizer, steps=range(steps))
    with pretend_to_capture(), pytest.raises(RuntimeError, match=f"cannot be captured.*{message}"):
        train(model, optimizer)


@pytest.mark.slow
@pytest.mark.parametrize("is_sequential", [False, True])
def test_a_step_that_does_not_measure_runs_the_compiled_model_whole(is_sequential):
    def loop(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    torch.compiler.reset()
    model, ran = stack_of(3) if is_sequential else Apply(loop, layers=stack_of(3)), []

    def backend(graph, _):
        layers = sum(node.target is F.linear for node in graph.graph.nodes)
        return lambda *inputs: ran.append(layers) or graph(*inputs)

    optimizer = KFAC(model, curvature_update_period=3, inverse_update_period=3)
    train(torch.compile(model, backend=backend), optimizer, steps=range(6))
    assert ran == [3] * 4
    optimizer.remove_hooks()
    assert model._compiled_call_impl is None


@pytest.mark.slow
def test_fullgraph_is_refused_with_the_cure():
    torch.compiler.reset()
    model = stack_of(2)
    with pytest.raises(RuntimeError, match="without fullgraph=True"):
        train(torch.compile(model, backend="eager", fullgraph=True), KFAC(model), steps=range(1))


@pytest.mark.parametrize("damping", [None, 0.3])
def test_the_preconditioner_rewrites_the_gradients_and_no_parameter(damping):
    model, x = built(lambda: nn.Linear(5, 3, bias=False)), randn(9, 5)
    preconditioner, start = (
        kfac.Preconditioner(
            model,
            damping,
            "mse",
            estimation_mode="ggn_exact",
            use_exact_inverses=bool(damping),
            method=damping and "classic",
        ),
        model.weight.clone(),
    )
    model(x).square().mean().backward()
    gradient, inputs = model.weight.grad.clone(), x.T @ x / 9
    preconditioner.step()
    if damping:
        expected = gradient @ torch.linalg.inv(2 / 3 * inputs + 0.3 * torch.eye(5).double())
    else:
        expected = gradient @ damped_inverse(inputs, lambda _: 0.1)
        expected *= gradient.square().sum() / (gradient * expected).sum()
    close(model.weight.grad, expected, 1e-7)
    assert_same(model.weight, start)


def test_the_preconditioner_speeds_sgd_up_and_resumes():
    x, losses = randn(32, 5) * torch.tensor([4, 1, 1, 0.5, 0.5]), []
    for is_preconditioned in (False, True):
        model = built(lambda: nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2)))
        optimizer, preconditioner = torch.optim.SGD(model.parameters(), 0.05), kfac.Preconditioner(model, loss="mse")
        for step in range(100):
            if step == 50:
                saved = preconditioner.state_dict()
                preconditioner.remove_hooks()
                (preconditioner := kfac.Preconditioner(model, loss="mse")).load_state_dict(saved)
            optimizer.zero_grad()
            (loss := F.mse_loss(model(x), x[:, 3:])).backward()
            if is_preconditioned:
                preconditioner.step()
            optimizer.step()
        losses.append(loss)
    assert losses[1] < losses[0] / 2


@pytest.mark.parametrize("damping", [None, 0.3])
def test_a_grad_scaler_does_not_change_the_preconditioners_steps(damping):
    x, models = randn(32, 5).float(), []
    for is_scaled in (False, True):
        models.append(model := built(lambda: nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2))).float())
        optimizer, preconditioner = (
            torch.optim.SGD(model.parameters(), 0.05),
            kfac.Preconditioner(model, damping, "mse", method=damping and "classic"),
        )
        scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=is_scaled)
        for _ in range(6):
            optimizer.zero_grad()
            scaler.scale(F.mse_loss(model(x), x[:, 3:])).backward()
            preconditioner.step()
            scaler.step(optimizer)
            scaler.update()
    torch.testing.assert_close(*(model.state_dict() for model in models))
