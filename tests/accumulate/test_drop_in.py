"""`torchlopt.MultiSteps`, against one large batch and against the stateless form."""

import copy
import functools
import io

import pytest
import torch
from torch import nn

import torchlopt
from tests.helpers import FUSED_RULES, assert_same, randn, random_theta, small_model, snapshot
from torchlopt import MultiSteps, accumulate

pytestmark = pytest.mark.filterwarnings("ignore:MultiSteps skipped")

VELO = FUSED_RULES[2]
INNER = {
    "adam": lambda model: torch.optim.AdamW(model.parameters(), 0.01),
    "velo": lambda model: torchlopt.LearnedOptimizer(model.parameters(), (VELO, random_theta(VELO)), 20),
    "kfac": lambda model: torchlopt.KFAC(model, loss="mse", estimation_mode="ggn_exact", inverse_update_period=2),
}
SAMPLING = {**INNER, "kfac": lambda model: torchlopt.KFAC(model, loss="mse", inverse_update_period=2)}


def fresh(make, k=None, dtype=torch.float64, **options):
    model = small_model(dtype=dtype)
    return model, make(model) if k is None else MultiSteps(make(model), k, **options)


def feed(model, optimizer, x, factor=1.0, **keywords):
    optimizer.zero_grad()
    x = x.to(model[0].weight.dtype)
    loss = factor * (model(x) - x[:, :3].sin()).square().mean()
    loss.backward()
    optimizer.step(loss=loss, **keywords) if hasattr(optimizer, "observe_loss") else optimizer.step()


def state_of(model, optimizer):
    return model.state_dict(), list(getattr(optimizer, "inner_opt", optimizer).state.values())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("inner", INNER)
@pytest.mark.parametrize(("sizes", "k"), [([4, 4, 4], 3), ([7, 0, 1, 4], 4), ([5, 7], 5)])
def test_micro_batches_equal_one_large_batch(inner, sizes, k):
    parts, whole = fresh(INNER[inner], k), fresh(INNER[inner])
    for step in range(4):
        feed(*whole, x := randn(12, 5, seed=step))
        for part in x.split(sizes):
            feed(*parts, part, weight=len(part) if len(set(sizes)) > 1 else None)
        assert parts[1].has_updated == (len(sizes) == k)
        parts[1].flush()
    assert parts[1].gradient_step == 4
    torch.testing.assert_close(state_of(*parts), state_of(*whole), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("inner", INNER)
def test_a_sum_equals_one_batch_with_the_summed_loss(inner):
    parts, whole = fresh(INNER[inner], 3, use_grad_mean=False), fresh(INNER[inner])
    if inner == "kfac":
        model = whole[0]
        settings = {"estimation_mode": "ggn_exact", "inverse_update_period": 2}
        whole = model, torchlopt.KFAC(model, loss="mse", reduction="batchmean", **settings)
    for step in range(3):
        x = randn(12, 5, seed=step)
        whole[1].zero_grad()
        loss = (whole[0](x) - x[:, :3].sin()).square().mean()
        (3 * loss).backward()
        whole[1].step(lambda loss=loss: loss)
        for part in x.split(4):
            feed(*parts, part)
    torch.testing.assert_close(state_of(*parts), state_of(*whole), rtol=1e-9, atol=1e-9)


def test_it_equals_the_stateless_form_under_a_schedule_with_skips():
    options = {"every_k_schedule": lambda step: step + 1, "should_skip_update_fn": accumulate.skip_not_finite}
    param, stateless = nn.Parameter(randn(3)), accumulate.MultiSteps(torchlopt.adam(0.1), **options)
    optimizer, params = MultiSteps(torch.optim.Adam([param], 0.1), **options), [randn(3)]
    state = stateless.init(params)
    for step in range(12):
        param.grad = randn(3, seed=step) / (step % 4 != 1)
        optimizer.step()
        updates, state = stateless.update([param.grad], state, params)
        params = torchlopt.apply_updates(params, updates)
        assert (optimizer.has_updated, optimizer.mini_step) == (stateless.has_updated(state), state.mini_step)
        assert_same(optimizer.skip_state, state.skip_state)
        torch.testing.assert_close(param.data, params[0], rtol=0, atol=1e-12)


@pytest.mark.parametrize("inner", SAMPLING)
@pytest.mark.parametrize(
    ("rule", "bad"),
    [
        (accumulate.skip_not_finite, torch.nan),
        (functools.partial(accumulate.skip_large_updates, max_squared_norm=100.0), 1e6),
    ],
)
def test_a_skipped_micro_batch_leaves_no_trace(inner, rule, bad):
    dirty, clean = (fresh(SAMPLING[inner], 2, should_skip_update_fn=rule) for _ in range(2))
    for step in range(5):
        feed(*dirty, randn(4, 5, seed=99), bad)
        assert not dirty[1].has_updated
        for run in (dirty, clean):
            feed(*run, randn(4, 5, seed=step))
    assert_same(snapshot(*dirty), snapshot(*clean))


@pytest.mark.parametrize("inner", SAMPLING)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stop", [2, 3, 7])
def test_resume_inside_a_window_is_bit_exact(inner, dtype, stop):
    unbroken, resumed = (fresh(SAMPLING[inner], 3, dtype) for _ in range(2))
    for step in range(12):
        if step == stop:
            torch.save(snapshot(*unbroken), file := io.BytesIO())
            file.seek(0)
            for part, saved in zip(resumed, torch.load(file, weights_only=True), strict=True):
                part.load_state_dict(saved)
        for run in [unbroken, resumed][: 1 + (step >= stop)]:
            feed(*run, randn(4, 5, seed=step), weight=1 + step % 2)
    assert_same(snapshot(*resumed), snapshot(*unbroken))


def test_a_missing_gradient_counts_as_zero_unless_it_is_missing_throughout():
    always, once, never = params = [nn.Parameter(torch.ones(())) for _ in range(3)]
    optimizer = MultiSteps(torch.optim.SGD(params, 0.5, weight_decay=0.5), 2)
    for step in range(2):
        optimizer.zero_grad()
        (always + once if step == 0 else always + 0).backward()
        optimizer.step()
    assert [always, once, never] == [0.25, 0.5, 1.0]


def test_it_holds_one_float32_copy_of_the_gradients_and_keeps_small_terms():
    param = nn.Parameter(torch.zeros(7, dtype=torch.bfloat16))
    optimizer = MultiSteps(torch.optim.SGD([param], 1.0), 512, use_grad_mean=False)
    for _ in range(512):
        param.grad = torch.ones_like(param)
        optimizer.step()
    assert param.tolist() == [-512] * 7
    assert [buffer.nbytes for buffer in optimizer._window.buffers.values()] == [28]


def test_small_terms_add_up_in_a_bfloat16_accumulator():
    param = nn.Parameter(torch.zeros(64))
    optimizer = MultiSteps(torch.optim.SGD([param], 1.0), 200, False, accumulator_dtype=torch.bfloat16)
    for step in range(200):
        param.grad = torch.full_like(param, 0.001 if step else 1.0)
        optimizer.step()
    torch.testing.assert_close(param.data, torch.full_like(param, -1.199), rtol=0, atol=0.02)


def test_skips_are_counted_and_warned_of():
    model, optimizer = fresh(INNER["adam"], 2, should_skip_update_fn=accumulate.skip_not_finite)
    feed(model, optimizer, randn(4, 5))
    with pytest.warns(RuntimeWarning, match="skipped a micro-batch"):
        feed(model, optimizer, randn(4, 5), torch.nan)
    assert (optimizer.skipped_steps, optimizer.mini_step) == (1, 1)


@pytest.mark.parametrize("unscaled_first", [False, True])
def test_only_a_grad_scaler_is_told_that_it_handles_overflow(unscaled_first):
    """Lightning refuses to clip for an optimizer that says so."""
    (model, optimizer), scaler = fresh(INNER["adam"], 1, torch.float32), torch.amp.GradScaler("cpu")
    assert not optimizer._step_supports_amp_scaling
    for factor in (1.0, torch.inf):
        scaler.scale(factor * model(torch.ones(5)).sum()).backward()
        if unscaled_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert (optimizer.gradient_step, optimizer.skipped_steps, optimizer.has_updated) == (1, 1, False)


def test_flushing_nothing_or_a_window_without_weight_takes_no_step():
    model, optimizer = fresh(INNER["adam"], 2)
    optimizer.flush()
    for _ in range(2):
        feed(model, optimizer, randn(4, 5), torch.nan, weight=0)
    assert (optimizer.gradient_step, optimizer.mini_step, optimizer.has_updated) == (0, 0, False)
    assert_same(model.state_dict(), small_model(dtype=torch.float64).state_dict())


def saved_by(make, model):
    optimizer = MultiSteps(make(model), 2)
    for step in range(3):
        feed(model, optimizer, randn(4, 5, seed=step))
    return optimizer.state_dict()


def newer(saved):
    saved["param_groups"][0]["multi_steps"]["format_version"] = 2
    return saved


@pytest.mark.parametrize(
    ("foreign", "message"),
    [
        (lambda: saved_by(lambda m: torch.optim.SGD(m.parameters()), small_model()), "'SGD'.*'AdamW'"),
        (lambda: saved_by(INNER["adam"], nn.Sequential(nn.Linear(5, 6), nn.Linear(6, 3))), r"shape \(7, 5\)"),
        (lambda: newer(saved_by(INNER["adam"], small_model())), "format version 2"),
    ],
)
def test_a_foreign_state_dict_is_refused_around_torchs_optimizers_too(foreign, message):
    model, optimizer = fresh(INNER["adam"], 2)
    feed(model, optimizer, randn(4, 5))
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(foreign())
    assert_same(optimizer.state_dict(), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fresh(INNER["adam"], 0), "every_k_schedule .*got 0"),
        (lambda: fresh(INNER["adam"], 2.5), "every_k_schedule .*got 2.5"),
        (
            lambda: [feed(*run, randn(4, 5)) for run in [fresh(INNER["adam"], lambda n: 1 - n)] * 2],
            r"schedule\(1\).*got 0",
        ),
        (lambda: feed(*fresh(INNER["adam"], 2), randn(4, 5), weight=-1), "weight .*-1"),
        (lambda: fresh(lambda m: torch.optim.LBFGS(m.parameters()), 2), "cannot wrap a LBFGS"),
        (lambda: MultiSteps(torchlopt.adam(0.1), 2), "accumulate.MultiSteps"),
        (
            lambda: fresh(lambda m: torchlopt.KFAC(m, method="classic", use_adaptive_learning_rate=True), 2),
            "Drop MultiSteps",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def helm_with_average(model):
    return torchlopt.Helm(model, average=True)


def test_helms_length_stats_and_average_are_passed_on():
    (model, optimizer), (whole, helm) = fresh(helm_with_average, 2), fresh(helm_with_average)
    for step in range(9):
        if step == 3:
            optimizer.finish_in(6)
            helm.finish_in(6)
        feed(whole, helm, x := randn(8, 5, seed=step))
        for part in x.chunk(2):
            feed(model, optimizer, part)
    torch.testing.assert_close(optimizer.stats, helm.stats)
    own = copy.deepcopy(model.state_dict())
    with optimizer.averaged(), helm.averaged():
        torch.testing.assert_close(model.state_dict(), whole.state_dict())
        assert not model[0].weight.equal(own["0.weight"])
        with pytest.raises(RuntimeError, match="Leave the averaged"):
            feed(model, optimizer, x)
    assert optimizer.mini_step == 0


def test_a_hook_on_the_inner_optimizer_clips_the_whole_window():
    model, optimizer = fresh(lambda model: torch.optim.SGD(model.parameters(), 1.0), 2)

    def clip(*_):
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    optimizer.inner_opt.register_step_pre_hook(clip)
    before = nn.utils.parameters_to_vector(model.parameters())
    for step in range(2):
        feed(model, optimizer, randn(4, 5, seed=step))
    assert (nn.utils.parameters_to_vector(model.parameters()) - before).norm().item() == pytest.approx(0.01, rel=1e-4)


@pytest.mark.parametrize("is_tied_once", [False, True])
def test_sparse_gradients_reach_helm_as_one_large_batchs_would_also_after_a_resume(is_tied_once):
    def build(k=None):
        table = nn.Embedding.from_pretrained(randn(50, 4), freeze=False, sparse=True)
        helm = torchlopt.Helm(table)
        return table, MultiSteps(helm, k, should_skip_update_fn=accumulate.skip_not_finite) if k else helm

    def loss_on(table, rows, is_tied=False):
        return table(rows).sin().mean() + (table.weight.mean() if is_tied else 0)

    (table, optimizer), (whole, helm) = build(3), build()
    for step, rows in enumerate(torch.randint(20, (4, 6), generator=torch.Generator().manual_seed(0))):
        is_tied = is_tied_once and step == 2
        helm.zero_grad()
        (loss_on(whole, rows) + (whole.weight.mean() / 3 if is_tied else 0)).backward()
        helm.step()
        for part, factor in zip([rows[:1], rows[1:3], rows, rows[3:]], [1, 1, torch.nan, 1], strict=True):
            optimizer.zero_grad()
            (factor * loss_on(table, part, is_tied and len(part) == 2)).backward()
            optimizer.step(weight=len(part))
            saved, (table, optimizer) = snapshot(table, optimizer), build(3)
            table.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
    torch.testing.assert_close(table.weight, whole.weight)
    assert table.weight[20:].equal(randn(50, 4)[20:]) != is_tied_once
