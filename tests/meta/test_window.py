"""Whole windows against steps taken one by one. On a CPU a recording stands in for the CUDA graph."""

import copy
import io
import pickle
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

import torchlopt
from tests.helpers import ALL_RULES, FUSED_RULES, HELM2, assert_same, randn, random_theta, rule_id, seeded
from tests.meta.problems import Operations, estimates, lopt_step, regression
from tests.optim.recorder import Recording, pretend_to_capture
from torchlopt import learned, meta, tasks
from torchlopt._tree import tree_leaves, tree_map
from torchlopt.learned.kernels import dispatch, tensor_table
from torchlopt.meta import streams
from torchlopt.meta.estimators.base import StepLog
from torchlopt.meta.unroll import graphs
from torchlopt.meta.unroll.slots import repeated
from torchlopt.meta.unroll.truncated_step import Unroll, run_to_end
from torchlopt.meta.unroll.window import UnrollWindow

pytestmark = pytest.mark.filterwarnings("error:Cannot replay", "error:Cannot capture", "error:vmap cannot")
SGD, SGDM = learned.LearnableSGD(0.1), learned.LearnableSGDM(0.05)
ESTIMATORS = {
    "pes": lambda step: meta.TruncatedPES(step, 4, std=0.03),
    "es_single": lambda step: meta.ESSingle(step, 4, std=0.03),
    "truncated_es": lambda step: meta.TruncatedES(step, 4, std=0.03),
    "full_es": lambda step: meta.FullES(step, meta.LogUniformLengthSchedule(3, 90), std=0.03),
    "truncated_grad": lambda step: meta.TruncatedGrad(step, 3, recompute_every=2),
}


def network(dropout=0.3):
    return nn.Sequential(nn.Linear(3, 4, False), nn.BatchNorm1d(4), nn.Dropout(dropout), nn.Tanh(), nn.Linear(4, 1))


class SingleSteps(meta.VectorizedLOptTruncatedStep):
    """Has no window: each partner takes the pure `unroll_step`."""

    _unroll = meta.VectorizedTruncatedStep._unroll


ONE_BY_ONE = {"kind": SingleSteps, "replay": False}


def step_of(name, rule, task=None, lengths=(2, 9), kind=meta.VectorizedLOptTruncatedStep, **options):
    family = tasks.single_task_to_family(task or regression(network))
    schedule = meta.NeverEndingTruncationSchedule() if name == "full_es" else meta.LogUniformLengthSchedule(*lengths)
    return kind(family, rule, schedule, 3, **options)


def results(name, rule, task=None, windows=4, device="cpu", dtype=torch.float32, **options):
    """Each window has another theta."""
    estimator, found = ESTIMATORS[name](step_of(name, rule, task, **options)), []
    thetas = [tree_map(lambda x: x.to(device), random_theta(rule, seed, dtype)) for seed in range(windows)]
    state = estimator.init_worker_state(meta.WorkerWeights(thetas[0]), key := seeded())
    for theta in thetas:
        out, _ = estimator.compute_gradient_estimate(meta.WorkerWeights(theta), key, state)
        found.append((out.mean_loss, out.grad, state := out.unroll_state, out.unroll_info))
    return found


@pytest.mark.parametrize(
    ("name", "rule", "options"),
    [
        *(("pes", rule, {}) for rule in (*FUSED_RULES, HELM2, ALL_RULES[-1])),
        *((name, FUSED_RULES[1], {}) for name in ("es_single", "truncated_es", "full_es")),
        ("es_single", SGDM, {"meta_loss_split": "outer_valid", "step_factor": "tensor", "step_factor_range": (0.5, 2)}),
        ("es_single", HELM2, {"meta_loss_split": "same_data", "step_factor": "global", "lengths": (1, 3)}),
    ],
    ids=lambda value: rule_id(value) if isinstance(value, learned.Rule) else None,
)
def test_windows_equal_single_steps_across_resets_and_new_weights(name, rule, options, device):
    # The pure step is costly, and test_lopt_step.py holds each rule's window against it.
    expected = results(name, rule, device=device, **({"replay": False} if name == "pes" else ONE_BY_ONE), **options)
    # On a GPU, Helm's kernels multiply in TF32.
    most = 2e-2 if device.type == "cuda" and rule is HELM2 else 2e-3
    torch.testing.assert_close(results(name, rule, device=device, **options), expected, rtol=most, atol=most)


def test_a_window_makes_no_generator_copies_no_module_and_binds_once():
    run, calls = UnrollWindow.run, []

    def watched(*arguments):
        if arguments[0]._graphs is None:
            # The first run records.
            return run(*arguments)
        with (
            mock.patch("torchlopt._random.Generator", side_effect=AssertionError),
            mock.patch("copy.deepcopy", side_effect=AssertionError),
            mock.patch.object(nn.Module, "__call__", side_effect=AssertionError),
        ):
            calls.append(any(segment.reset for segment in arguments[1]))
            return run(*arguments)

    with mock.patch.object(UnrollWindow, "run", watched), mock.patch.object(dispatch, "bind", wraps=dispatch.bind):
        results("pes", HELM2)
        assert dispatch.bind.call_count == 1
    assert any(calls)


@pytest.fixture
def replays(device):
    """The number of times that each graph was launched."""
    counts, capture, launch = [], graphs._Capturer.capture, tensor_table.launch

    def recorded(_, work):
        def remembered(*arguments, **constants):
            recording.calls.append((launch, arguments, constants, None))
            with _disable_current_modes():
                launch(*arguments, **constants)

        with pretend_to_capture(), mock.patch.object(tensor_table, "launch", remembered), Recording() as recording:
            work()
        # Unlike a capture, that has done the work once.
        turns = iter([lambda: None])
        return lambda: next(turns, recording.replay)()

    def counted(self, work):
        replay, place = (capture if device.type == "cuda" else recorded)(self, work), len(counts)
        counts.append(0)
        return lambda: (counts.__setitem__(place, counts[place] + 1), replay())

    stand_ins = {} if device.type == "cuda" else {"__init__": lambda *_: None, "warm_up": lambda _, work: work()}
    with (
        mock.patch.multiple(graphs._Capturer, capture=counted, **stand_ins),
        mock.patch.object(graphs, "can_capture", return_value=True),
    ):
        yield counts


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_graphs_replay_equal_to_single_steps_across_resets(name, dropout, device, replays):
    def run(**options):
        task = regression(lambda: network(dropout), torch.float64)
        return results(name, SGDM, task, 7, device, torch.float64, lengths=(5, 30), step_factor="tensor", **options)

    options = {"step_factor_range": (0.2, 1), "meta_loss_split": "inner_valid" if dropout else None}
    torch.testing.assert_close(run(**options), run(replay=False, **options))
    assert max(replays) > 2


def test_a_window_with_no_reset_is_one_launch(device, replays):
    results("pes", SGDM, regression(lambda: network(0.0)), 5, device, lengths=(99, 99))
    assert replays == [4]


@pytest.mark.slow
@pytest.mark.parametrize("rule", [HELM2, FUSED_RULES[1]], ids=rule_id)
def test_graphs_of_the_triton_kernels_replay_equal_to_single_steps(rule, device, replays):
    pytest.importorskip("triton")
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("the interpreter is off")
    task, options = regression(lambda: nn.Linear(3, 1)), {"windows": 2, "device": device, "lengths": (3, 6)}
    expected = results("es_single", rule, task, replay=False, **options)
    with dispatch.triton_anywhere():
        torch.testing.assert_close(results("es_single", rule, task, **options), expected, rtol=2e-3, atol=2e-3)
    assert max(replays) > 2


@pytest.mark.parametrize("rule", [HELM2, FUSED_RULES[1], SGDM], ids=rule_id)
def test_a_window_with_resets_reads_nothing_from_the_device(rule):
    has_triton = rule is not SGDM and pytest.importorskip("triton")
    step = step_of("pes", rule, regression(network, max_loss=3.0), meta_loss_split="inner_valid", step_factor="tensor")
    theta, log = tree_map(lambda x: x.to("meta"), random_theta(rule)), StepLog(12)
    state = repeated(step.init_step_state(theta, None, seeded()), 2)
    with dispatch.triton_anywhere(), mock.patch.object(tensor_table, "launch") as launch, torch.no_grad():
        run_to_end(step._unroll(Unroll(repeated(repeated(theta, 3), 2), 0, 12, None, log.write), state))
    assert (log.steps.loss.is_meta, log.steps.loss.shape, launch.called) == (True, (12, 2, 3), bool(has_triton))
    assert step._window[1]._graphs is not None
    assert log.steps.is_done[:-1].any(0).all()


def test_a_task_that_needs_the_host_is_not_captured_and_says_why(replays, device):
    class Masking(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.arange(3.0, device=x.device).nonzero().sum()

    with pytest.warns(RuntimeWarning, match="Cannot capture the task Masking in a CUDA graph.*nonzero"):
        results("pes", SGD, regression(lambda: Masking(3, 1)), device=device)
    assert not replays


class Ragged(tasks.Task):
    """One batch in twelve is longer."""

    datasets = tasks.Datasets(lambda key: torch.randn(2 + (key.initial_seed() % 12 == 0), generator=key))

    def init(self, key):
        return torch.randn(2, generator=key)

    def loss(self, params, key, data):
        return (params - data.mean()).square().sum()


@pytest.mark.parametrize("name", ["es_single", "full_es"])
def test_batches_that_change_their_shape_run_as_python_and_change_no_bit(name):
    with pytest.warns(RuntimeWarning, match="whole windows of the task Ragged.*batches differ in shape"):
        found = results(name, SGDM, Ragged(), 8)
    assert_same(found, results(name, SGDM, Ragged(), 8, **ONE_BY_ONE))


def test_a_rule_that_swaps_its_entries_is_replayed_rightly():
    class Swapping(learned.Rule):
        def init(self, key):
            return {"lr": torch.tensor(0.1)}

        def opt_fn(self, theta):
            def update(grads, state, params):
                return -theta["lr"] * state["a"] * grads, {"a": state["b"], "b": state["a"]}

            return torchlopt.Transform(lambda params: {"a": 1 + 0 * params, "b": 0 * params}, update)

    task = Ragged()
    task.datasets = tasks.Datasets(lambda key: torch.randn(2, generator=key))
    assert_same(results("pes", Swapping(), task), results("pes", Swapping(), task, **ONE_BY_ONE))


class Remembering(tasks.Task):
    """Its state is a view of the parameters before the step, and a total that may begin as an integer."""

    def __init__(self, first_total):
        self.first_total = first_total

    def init_with_state(self, key):
        return torch.randn(2, generator=key), {"last": torch.zeros(2), "total": torch.tensor(self.first_total)}

    def loss_with_state(self, params, state, key, data):
        loss = (params - state["last"] - state["total"]).square().sum()
        return loss, {"last": params.detach(), "total": state["total"] + 0.5}


@pytest.mark.parametrize("name", ["pes", "full_es"])
@pytest.mark.parametrize("is_integer", [False, True])
def test_a_tasks_state_may_view_the_parameters_and_change_its_dtype(name, is_integer):
    task = Remembering(0 if is_integer else 0.0)
    with pytest.warns(RuntimeWarning, match="changes the shapes or the dtypes") if is_integer else nullcontext():
        found = results(name, SGD, task, 2)
    assert_same(found, results(name, SGD, task, 2, **ONE_BY_ONE))


def test_estimators_that_take_turns_give_the_same_bits():
    def run():
        shared, other = step_of("pes", HELM2), step_of("full_es", HELM2)
        estimators = [ESTIMATORS["pes"](shared), ESTIMATORS["full_es"](other), ESTIMATORS["es_single"](shared)]
        estimators.append(ESTIMATORS["truncated_es"](step_of("pes", HELM2, replay=False)))
        learner = meta.SingleMachineGradientLearner(HELM2, estimators, torchlopt.adam(0.01))
        state = learner.init(seeded())
        for _ in range(3):
            state, *_ = learner.update(state, seeded())
        return state

    with mock.patch.object(streams, "most_streams", return_value=8):
        together = run()
    assert_same(together, run())


def test_the_host_launches_all_that_it_can_before_it_waits(device):
    order = []

    def work(name, launches):
        for _ in range(launches):
            order.append(name)
            yield False
        yield True
        order.append(name.upper())
        return name

    with mock.patch.object(streams, "most_streams", return_value=8):
        found = streams.run_together([work("a", 1), work("b", 4), work("c", 1)], [0, 1, 0], device)
    assert (found, "".join(order)) == (["a", "b", "c"], "abbbbAcCB")


@pytest.mark.parametrize("level", ["global", "tensor"])
def test_a_hidden_factor_multiplies_each_step_and_is_drawn_anew_for_each_episode(level):
    datas = randn(200, 8, 3).float(), randn(200, 8, 1, seed=1).float()

    def first_step(**options):
        step, theta = lopt_step(regression(), SGD, 1, 200, **options), SGD.init(seeded())
        start = step.init_step_state(theta, None, seeded())
        end, _ = step.unroll_step(theta, start, seeded(), datas, None)
        steps = tree_leaves(tree_map(torch.sub, end["params"], start["params"]))
        return steps, end, step.unroll_step(theta, end, seeded(1), datas, None)[0]

    plain, (scaled, end, later) = first_step()[0], first_step(step_factor=level, step_factor_range=(0.01, 1))
    factors = end["step_factors"]
    for ours, theirs, factor in zip(scaled, plain, factors.T, strict=True):
        torch.testing.assert_close(ours.flatten(1), factor[:, None] * theirs.flatten(1))
    assert 0.01 <= factors.min() < factors.max() <= 1
    assert float(factors.log10().mean()) == pytest.approx(-1, abs=0.1)
    assert bool((factors.std(1) == 0).all()) == (level == "global")
    assert (later["step_factors"] != factors).all()


def test_autocast_lowers_the_products_alone(device):
    task = regression(lambda: nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 1, False)))
    estimator = ESTIMATORS["pes"](step_of("pes", SGDM, task, autocast=torch.bfloat16))
    theta = tree_map(lambda x: x.to(device), random_theta(SGDM))
    loss, _, state, *_ = estimates(estimator, theta, 1)[0][0]
    with Operations() as operations:
        estimator.truncated_step._window[1]._train()
    assert (operations.products, loss.dtype) == ({torch.bfloat16}, torch.float32)
    assert {leaf.dtype for leaf in tree_leaves(state) if leaf.is_floating_point()} == {torch.float32}
    assert float(loss) == pytest.approx(float(results("pes", SGDM, task, 1, device)[0][0]), rel=0.02)


def test_a_loss_in_half_precision_is_refused_under_autocast():
    class Coarse(Ragged):
        datasets = None

        def loss(self, params, key, data):
            return (params[None] @ params[:, None]).reshape(())

    with pytest.raises(ValueError, match=r"loss of Coarse is torch\.bfloat16.*\.float\(\)"):
        results("pes", SGD, Coarse(), autocast=torch.bfloat16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"autocast": torch.float16}, "autocast must be None or torch.bfloat16"),
        ({"compile": True, "replay": False}, "replay is False"),
        ({"length_known_at": 80}, "a share of the episode"),
        ({"length_known_at": 0.8}, "learnable_sgd cannot learn of a run's end late"),
        ({"epochs_per_step": 0.1}, "learnable_sgd cannot be told the epochs"),
        ({"step_factor": "layer"}, "step_factor must be None, 'global' or 'tensor'"),
        ({"step_factor": "global", "step_factor_range": (2, 1)}, "0 < low <= high"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        step_of("pes", SGD, **options)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.load(io.BytesIO(pickle.dumps(value)))])
def test_a_copy_of_a_bound_step_binds_its_own_memory(duplicate):
    task = tasks.ModuleTask(nn.Linear(3, 1), nn.MSELoss(), (randn(9, 3).float(), randn(9, 1).float()), 4)
    estimator, theta = ESTIMATORS["pes"](step_of("pes", FUSED_RULES[1], task)), random_theta(FUSED_RULES[1])
    expected = estimates(estimator, theta, 2)[-1][0]
    assert_same(estimates(duplicate(estimator), theta, 2)[-1][0], expected)


def convnet():
    layers = nn.Conv2d(1, 2, 3, padding=1), nn.MaxPool2d(2, 1), nn.Dropout(0.2), nn.Flatten(), nn.Linear(8, 1)
    return nn.Sequential(nn.Linear(3, 9), nn.Unflatten(1, (1, 3, 3)), *layers)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rule"), [("es_single", HELM2), ("pes", SGDM), ("truncated_grad", SGD)])
def test_compiling_changes_only_the_rounding_and_the_same_way_each_time(name, rule, device):
    def run(**options):
        return results(name, rule, regression(convnet), 2, device, **options)

    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        torch.testing.assert_close(found := run(compile=True), run(replay=False), rtol=2e-3, atol=2e-3)
        assert_same(run(compile=True), found)


def test_each_graph_that_draws_is_captured_under_a_generator_state_of_its_own(monkeypatch):
    class Generator:
        """CUDA's is a pointer to a state, which a graph keeps from its capture, and advances at each replay."""

        def __init__(self, state):
            self.state = state

        def graphsafe_get_state(self):
            return Generator(self.state)

        def graphsafe_set_state(self, other):
            self.state = other.state

        def clone_state(self):
            return Generator(self.get_state())

        def get_state(self):
            return list(self.state)

        def set_state(self, numbers):
            self.state[:] = numbers

    default, captured = Generator(shared := [1]), []

    def capture(self, work):
        captured.append(state := default.state)
        return lambda: state.append(state[-1] + 1)

    monkeypatch.setattr(graphs, "global_generator", lambda _: default)
    monkeypatch.setattr(graphs._Capturer, "_capture", capture)
    with mock.patch.object(torch, "cuda"):
        replays = [graphs._Capturer(torch.device("cuda"), draws=True).capture(None) for _ in range(2)]
    assert len({id(state) for state in (shared, *captured)}) == 3
    default.set_state([10])
    for replay in replays:
        replay()
    assert default.state is shared
    assert shared == [10, 11, 12]
