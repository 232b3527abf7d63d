"""What a CUDA graph needs of a step. On a CPU a recording stands in for the graph, and the meta device for the GPU."""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch import nn

import torchlopt
from tests.helpers import ALL_RULES, FUSED_RULES, HELM, HELM2, assert_same, randn, random_theta, small_model, snapshot
from tests.optim.recorder import Ledger, Recording, capture, pretend_to_capture, tensors_in
from torchlopt import Helm, MultiSteps, TransformOptimizer, accumulate
from torchlopt._tree import tree_map
from torchlopt.learned.helm import factors

pytestmark = pytest.mark.filterwarnings("ignore:.* skipped a", "ignore:Detected call of `lr_scheduler")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

BUILT_IN = torchlopt.chain(
    torchlopt.clip_by_global_norm(1.0),
    torchlopt.adam(0.01),
    torchlopt.add_decayed_weights(-1e-3),
    torchlopt.scale_by_schedule(torchlopt.warmup_cosine_decay_schedule(0.1, 1.0, 2, 20)),
)
K = 3


def learned(rule):
    weights = rule, random_theta(rule)
    return lambda params, **options: torchlopt.LearnedOptimizer(params, weights, 50, fused=False, **options)


def transformed(transform):
    return lambda params, **options: TransformOptimizer(params, transform, weight_decay=0.01, **options)


BUILDERS = {
    "built_in": transformed(BUILT_IN),
    "own": transformed(torchlopt.Transform(BUILT_IN.init, BUILT_IN.update)),
    "helm": learned(HELM),
    "helm2": lambda params, **options: Helm(params, weights=(HELM2, random_theta(HELM2)), fused=False, **options),
    "average": lambda params, **options: BUILDERS["helm2"](params, average=True, **options),
    "velo": learned(FUSED_RULES[2]),
    "rnn_mlp": learned(ALL_RULES[-1]),
}
every_optimizer = pytest.mark.parametrize("name", BUILDERS)
alone_and_wrapped = pytest.mark.parametrize("k", [None, K])


class Loop:
    """A training step, or a window of them, that reads its batches from fixed tensors."""

    def __init__(self, build, k=None, device="cpu", dtype=torch.float32, **options):
        self.model = small_model(dtype=dtype).to(device)
        self.inner = build(self.model.parameters(), lr=torch.tensor(1.0, device=device))
        self.optimizer = MultiSteps(self.inner, k, **options) if k else self.inner
        self.batches = randn(K if k else 1, 8, 5).to(device, dtype)
        self.weights = torch.ones(len(self.batches), device=device)

    def feed(self, step, factor=1.0):
        self.batches.copy_(factor * randn(*self.batches.shape, seed=step))
        self.weights.copy_((step + torch.arange(len(self.weights))) % 3)

    def micro_step(self, number=0):
        self.optimizer.zero_grad()
        loss = (self.model(self.batches[number]) - 1).square().mean()
        loss.backward()
        weighted = {} if self.optimizer is self.inner else {"weight": self.weights[number]}
        self.optimizer.step(loss=loss.detach(), **weighted)

    def run(self):
        for number in range(len(self.batches)):
            self.micro_step(number)

    def saved(self):
        return snapshot(self.model, self.optimizer)

    def load(self, saved):
        self.model.load_state_dict(saved[0])
        self.optimizer.load_state_dict(saved[1])

    def addresses(self):
        return [tensor.data_ptr() for tensor in tensors_in(self.optimizer.state_dict())]


@every_optimizer
@alone_and_wrapped
def test_a_step_reads_no_value_and_puts_no_float64_on_the_device(name, k):
    loop = Loop(BUILDERS[name], k, "meta")
    with Ledger() as ledger:
        loop.run()
    assert loop.inner.state
    assert ("meta", torch.float64) not in ledger.dtypes


@every_optimizer
@alone_and_wrapped
def test_a_second_step_copies_nothing_from_the_host(name, k):
    loop = Loop(BUILDERS[name], k, "meta")
    loop.run()
    with Ledger() as ledger:
        loop.run()
    assert ledger.uploads == 0


def test_a_skip_rule_and_a_scaler_make_a_device_wait_only_where_a_window_may_end():
    loop = Loop(BUILDERS["built_in"], K, "meta", should_skip_update_fn=accumulate.skip_not_finite)
    loop.optimizer.grad_scale, loop.optimizer.found_inf = torch.ones(2, device="meta")
    for number in range(K - 1):
        loop.micro_step(number)
    assert len(loop.optimizer._window._unread) == K - 1
    loop.micro_step()
    assert loop.optimizer.has_updated


@every_optimizer
@alone_and_wrapped
def test_state_keeps_its_addresses_through_steps_and_a_resume(name, k, device):
    loop = Loop(BUILDERS[name], k, device)
    loop.run()
    addresses, saved, lr = loop.addresses(), loop.saved(), loop.optimizer.param_groups[0]["lr"]
    loop.run()
    assert loop.addresses() == addresses
    loop.load(tree_map(lambda leaf: leaf.cpu() if torch.is_tensor(leaf) else leaf, saved))
    assert_same(loop.saved(), saved)
    loop.run()
    assert loop.addresses() == addresses
    assert loop.optimizer.param_groups[0]["lr"] is lr


@pytest.mark.filterwarnings("error:.*Capture the graph again")
@pytest.mark.parametrize(
    ("name", "k", "dtype"),
    [
        *((name, k, torch.float32) for name in BUILDERS for k in (None, K)),
        *((name, None, torch.bfloat16) for name in ("built_in", "own", "rnn_mlp")),
    ],
)
def test_replays_equal_eager_steps_through_a_schedule_a_nan_and_a_resume(name, k, dtype, device, monkeypatch):
    # The host's count of Helm's steps cannot know of the skipped one. A graph's does.
    monkeypatch.setattr(factors, "counts_on_the_host", lambda device: False)
    eager, graphed = loops = [Loop(BUILDERS[name], k, device, dtype) for _ in range(2)]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(loop.inner, 0.8) for loop in loops]
    start = graphed.saved()
    graph = capture(graphed.run, device)
    graphed.load(start)
    for step in range(6):
        if step == 2:
            saved = eager.saved()
        for loop, run, scheduler in zip(loops, (eager.run, graph.replay), schedulers, strict=True):
            if step == 4:
                loop.load(saved)
            loop.feed(step, torch.nan if step == 2 else 1.0)
            run()
            scheduler.step()
        torch.testing.assert_close(graphed.model.state_dict(), eager.model.state_dict(), equal_nan=True)
    assert all(param.isfinite().all() for param in graphed.model.parameters())
    torch.testing.assert_close(*(list(loop.inner.state.values()) for loop in loops), rtol=1e-3, atol=1e-4)
    if isinstance(graphed.inner, torchlopt.LearnedOptimizer):
        assert graphed.inner.skipped_steps == eager.inner.skipped_steps == 1
    if k:
        assert (graphed.optimizer.gradient_step, graphed.optimizer.has_updated) == (4, True)


@needs_cuda
@pytest.mark.parametrize("inner", ["helm", "adamw"])
def test_cuda_graph_of_a_window_around_a_fused_optimizer(inner):
    def build(params, lr):
        if inner == "helm":
            return torchlopt.LearnedOptimizer(params, "helm-v1", 50, lr=lr)
        return torch.optim.AdamW(params, lr.fill_(0.01), fused=True, capturable=True)

    eager, graphed = (Loop(build, K, "cuda") for _ in range(2))
    graph = capture(graphed.run, torch.device("cuda"))
    eager.run()
    graphed.load(eager.saved())
    for step in range(3):
        for loop, run in ((eager, eager.run), (graphed, graph.replay)):
            loop.feed(step)
            run()
    torch.testing.assert_close(graphed.model.state_dict(), eager.model.state_dict())


@needs_cuda
def test_cuda_graph_of_one_micro_step_is_refused_and_eager_steps_go_on():
    loop, untouched = (Loop(BUILDERS["built_in"], K, "cuda") for _ in range(2))
    loop.run()
    # The outer context puts the stream back, which `graph` does not do after an error.
    with torch.cuda.stream(torch.cuda.current_stream()):  # noqa: SIM117
        with pytest.raises(RuntimeError, match="ended inside a window"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            loop.micro_step()
    for run in (loop.run, untouched.run, untouched.run):
        run()
    torch.testing.assert_close(loop.model.state_dict(), untouched.model.state_dict())


def test_a_capture_may_end_after_a_whole_window_and_not_inside_one(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", torchs_own := lambda graph: None)
    loop, graph = Loop(BUILDERS["built_in"], K), mock.Mock()
    loop.run()
    with pretend_to_capture():
        loop.run()
        assert torch.cuda.CUDAGraph.capture_end is torchs_own
        loop.micro_step()
    with pytest.raises(RuntimeError, match="ended inside a window"):
        torch.cuda.CUDAGraph.capture_end(graph)
    graph.reset.assert_called_once()
    assert (loop.optimizer.mini_step, torch.cuda.CUDAGraph.capture_end) == (0, torchs_own)


def test_a_replay_refuses_to_add_to_an_open_window():
    loop = Loop(BUILDERS["built_in"], K)
    graph = capture(loop.run, torch.device("cpu"))
    loop.micro_step()
    with pytest.raises(RuntimeError, match="window open"):
        graph.replay()
    loop.optimizer.flush()
    steps = loop.optimizer.gradient_step
    graph.replay()
    assert loop.optimizer.gradient_step == steps + 1


def test_a_load_that_a_graph_would_not_see_is_reported():
    loop = Loop(BUILDERS["built_in"])
    capture(loop.run, torch.device("cpu"))
    saved = loop.saved()
    saved[1]["param_groups"][0]["weight_decay"] = 0.5
    with pytest.warns(RuntimeWarning, match="Capture the graph again"):
        loop.load(saved)


def with_state(first, following):
    return transformed(torchlopt.Transform(lambda params: first, lambda g, state, params: (g, following(state))))


def scheduled_float(params, lr):
    return torch.optim.lr_scheduler.ExponentialLR(TransformOptimizer(params, BUILT_IN), 0.9).optimizer


def observe_outside(loop):
    loop.optimizer.observe_loss(torch.ones((), device="meta"))
    return loop.optimizer.step


def overflow_flag(loop):
    loop.optimizer.found_inf = torch.zeros((), device="meta")


def freeze_one(loop):
    loop.model[0].bias.requires_grad_(False)


def stepping_with(**keywords):
    return lambda loop: functools.partial(loop.optimizer.step, **keywords)


REFUSALS = {
    "Python value": (with_state(0, lambda count: count + 1), {}, None),
    "made on the host": (with_state(torch.zeros(()), lambda _: torch.ones(())), {}, None),
    "lr is on the host": (scheduled_float, {}, None),
    "allocate the optimizer's state": (BUILDERS["built_in"], {}, freeze_one),
    "observed outside": (BUILDERS["own"], {}, observe_outside),
    "the loss is on the host": (BUILDERS["own"], {}, stepping_with(loss=1.0)),
    "loss is on the host": (BUILDERS["built_in"], {"k": K}, stepping_with(loss=1.0)),
    "weight is on another device": (BUILDERS["built_in"], {"k": K}, stepping_with(weight=torch.ones(()))),
    "a skip rule": (BUILDERS["built_in"], {"k": K, "should_skip_update_fn": accumulate.skip_not_finite}, None),
    "GradScaler": (BUILDERS["built_in"], {"k": K}, overflow_flag),
    "k follows a schedule": (BUILDERS["built_in"], {"k": lambda step: K}, None),
    "began outside": (BUILDERS["built_in"], {"k": K}, Loop.micro_step),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_a_replay_would_get_wrong_is_refused_at_capture(message):
    build, options, prepare = REFUSALS[message]
    loop = Loop(build, device="meta", **options)
    loop.run()
    work = (prepare and prepare(loop)) or loop.run
    with pretend_to_capture(), pytest.raises(RuntimeError, match=f"cannot be captured.*{message}"):
        work()


@alone_and_wrapped
def test_a_first_step_is_refused_at_capture_with_nothing_changed(k):
    loop = Loop(BUILDERS["built_in"], k)
    before = loop.saved()
    with pretend_to_capture(), pytest.raises(RuntimeError, match="would allocate"):
        loop.run()
    assert_same(loop.saved(), before)


def test_a_skip_on_the_device_equals_one_on_the_host():
    for rule in (accumulate.skip_not_finite, functools.partial(accumulate.skip_large_updates, max_squared_norm=1e3)):
        on_host, on_device = (Loop(BUILDERS["built_in"], K, should_skip_update_fn=rule) for _ in range(2))
        for step in range(9):
            for loop in (on_host, on_device):
                loop.feed(step, torch.nan if step in (1, 4, 6) else 1.0)
            on_host.micro_step()
            with Recording():
                on_device.micro_step()
            assert on_device.optimizer.has_updated == on_host.optimizer.has_updated
        # The third has no weight, and so is not skipped.
        assert on_device.optimizer.skipped_steps == on_host.optimizer.skipped_steps == 2
        torch.testing.assert_close(on_device.optimizer.skip_state, on_host.optimizer.skip_state)
        torch.testing.assert_close(on_device.model.state_dict(), on_host.model.state_dict())


@pytest.mark.parametrize("weight", [0.0, -1.0, torch.nan])
def test_a_weight_that_the_device_could_not_refuse_is_reported(weight):
    loop = Loop(BUILDERS["built_in"], K)
    loop.weights.fill_(weight)
    with Recording():
        loop.run()
    with pytest.warns(UserWarning, match="weight= on the device"):
        assert all(tensor.isfinite().all() for tensor in tensors_in(copy.deepcopy(loop.optimizer.state_dict())))


def ledger_of(shapes, transform, dtype=torch.float32, k=None):
    params = [nn.Parameter(torch.empty(shape, dtype=dtype, device="meta")) for shape in shapes]
    for param in params:
        param.grad = torch.empty_like(param)
    groups = [{"params": params[:1], "weight_decay": 0.0}, {"params": params[1:]}]
    optimizer = TransformOptimizer(groups, transform, torch.ones((), device="meta"), 0.1)
    if k:
        optimizer = MultiSteps(optimizer, k, should_skip_update_fn=accumulate.skip_not_finite)
    for ledger in (Ledger(), Ledger()):
        with ledger:
            for _ in range(k or 1):
                optimizer.step()
    return ledger, sum(param.nbytes for param in params)


BUDGETED = {
    "chain": BUILT_IN,
    "sgd": torchlopt.sgd(0.1, 0.9, nesterov=True),
    "averages": torchlopt.chain(accumulate.trace(0.9), accumulate.ema(0.9), torchlopt.scale(-0.1)),
}


@pytest.mark.parametrize(
    ("name", "dtype", "k"), [*((name, torch.float32, None) for name in BUDGETED), ("sgd", torch.bfloat16, 2)]
)
def test_built_in_transforms_take_as_many_operations_for_many_tensors_as_for_few(name, dtype, k):
    few, many = (ledger_of([(8, 8), (3,)] * count, BUDGETED[name], dtype, k)[0].operations for count in (2, 12))
    assert few == many <= 120


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_table_needs_under_two_more_copies(dtype):
    ledger, size = ledger_of([(1_000_000, 16), (16,)], BUILT_IN, dtype)
    assert 0 < ledger.peak_bytes < 2 * size
