"""What PyTorch asks of any optimizer, over every drop-in class."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import torchlopt
from tests.helpers import (
    ALL_RULES,
    FUSED_RULES,
    HELM,
    HELM2,
    assert_same,
    batch_loss,
    random_theta,
    small_model,
    snapshot,
    train,
)
from torchlopt import Helm

# These tests choose large values, to see their effect.
pytestmark = pytest.mark.filterwarnings(
    "ignore:helm2? (decays the weights|chooses its own)", "ignore:.* has passed the"
)


def learned(rule, **options):
    return lambda _, params, **more: torchlopt.LearnedOptimizer(
        params, (rule, random_theta(rule)), 20, **options, **more
    )


def helm(**options):
    return lambda _, params, **more: Helm(params, weights=(HELM2, random_theta(HELM2)), **options, **more)


def transform(_, params, **options):
    chain = torchlopt.chain(torchlopt.clip_by_global_norm(1.0), torchlopt.adam(0.01))
    return torchlopt.TransformOptimizer(params, chain, **options)


def kfac(model, params, **options):
    settings = {"damping": 0.1, "norm_constraint": None, "inverse_update_period": 3, "estimation_mode": "ggn_exact"}
    return torchlopt.KFAC(model, loss="mse", params=params, method="classic", **settings, **options)


def normalized_kfac(model, params, **options):
    return torchlopt.KFAC(
        model, loss="mse", params=params, inverse_update_period=3, estimation_mode="ggn_exact", **options
    )


def one_then_two(step):
    return 2 if step else 1


def accumulated(build):
    return lambda *arguments, **options: torchlopt.MultiSteps(build(*arguments, **options), one_then_two)


BUILDERS = {
    "transform": transform,
    "adafac_mlp": learned(FUSED_RULES[1]),
    "adafac_mlp, plain": learned(FUSED_RULES[1], fused=False),
    "velo": learned(FUSED_RULES[2]),
    "celo2": learned(FUSED_RULES[4]),
    "helm": learned(HELM),
    "helm, plain": learned(HELM, fused=False),
    "helm2": helm(),
    "helm2, plain": helm(num_steps=20, fused=False),
    "multi_steps, helm2": accumulated(helm()),
    "rnn_mlp": learned(ALL_RULES[-1]),
    "kfac": kfac,
    "normalized kfac": normalized_kfac,
    "multi_steps, normalized kfac": accumulated(normalized_kfac),
    "multi_steps, velo": accumulated(learned(FUSED_RULES[2])),
    "multi_steps, kfac": accumulated(kfac),
}


@pytest.fixture(params=BUILDERS)
def build(request):
    return lambda model, params=None, **options: BUILDERS[request.param](model, params or model.parameters(), **options)


@pytest.fixture
def fresh(build, device):
    def make(dtype=torch.float32, **options):
        model = small_model(dtype=dtype).to(device)
        return model, build(model, **options)

    return make


def trained(fresh, steps=3, **options):
    model, optimizer = fresh(**options)
    train(model, optimizer, range(steps))
    return model, optimizer


def test_a_closure_runs_once_with_gradients_on_and_its_result_is_returned(fresh):
    model, optimizer = fresh()
    losses = []

    def closure():
        losses.append(batch_loss(model, 0))
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        result = optimizer.step(closure=closure)
    assert len(losses) == 1
    assert result is losses[0]
    assert_same(snapshot(model, optimizer), snapshot(*trained(fresh, 1)))


def test_a_loss_that_is_handed_over_beats_the_closures(fresh):
    results = []
    for way in ("keyword", "observed"):
        model, optimizer = fresh()
        for step in range(4):
            optimizer.zero_grad()
            loss = batch_loss(model, step)
            loss.backward()
            optimizer.observe_loss(loss.item() if way == "observed" else -1.0)
            optimizer.step(lambda: torch.tensor(99.0), loss=loss if way == "keyword" else None)
        results.append(snapshot(model, optimizer))
    assert_same(results[0], results[1])
    assert_same(results[0], snapshot(*trained(fresh, 4)))


def test_an_idle_parameter_keeps_its_value_and_state_and_sways_no_other(build):
    model, alone, idle = small_model(), small_model(), nn.Parameter(torch.ones(3, 3))
    optimizer = build(model, [idle, *model.parameters()], weight_decay=0.1)
    train(model, optimizer, range(1))
    first_state = copy.deepcopy(optimizer.state[idle])
    train(model, optimizer, range(1, 4))
    train(alone, build(alone, weight_decay=0.1), range(4))
    assert first_state
    assert_same((idle.data, optimizer.state[idle]), (torch.ones(3, 3), first_state))
    assert_same(model.state_dict(), alone.state_dict())


def test_a_step_without_gradients_does_nothing(fresh):
    model, optimizer = trained(fresh)
    optimizer.zero_grad()
    optimizer.step()
    train(model, optimizer, range(3, 5))
    assert_same(snapshot(model, optimizer), snapshot(*trained(fresh, 5)))


def test_groups_named_empty_or_repeating_a_parameter_change_nothing(build):
    model, plain = small_model(), small_model()
    named = list(model.named_parameters())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        train(model, build(model, [{"params": named[:1] * 2}, {"params": named[1:]}]), range(3))
    train(plain, build(plain, [{"params": []}, {"params": plain.parameters()}]), range(3))
    assert_same(model.state_dict(), plain.state_dict())


def test_a_group_added_in_mid_run_equals_one_that_was_idle_until_then(build):
    results = []
    for late in (True, False):
        model = small_model()
        model[2].requires_grad_(False)
        optimizer = build(model, model[0].parameters() if late else None)
        train(model, optimizer, range(2))
        model[2].requires_grad_(True)
        if late:
            optimizer.add_param_group({"params": model[2].parameters()})
        train(model, optimizer, range(2, 4))
        results.append(model.state_dict())
    assert not torch.equal(results[0]["2.weight"], small_model()[2].weight)
    assert_same(*results)


@pytest.mark.parametrize("lr", [0.5, torch.tensor(0.5)])
def test_lr_scales_the_whole_change_and_at_zero_keeps_every_bit(build, lr):
    start, full, model = small_model(), small_model(), small_model()
    train(full, build(full, lr=1.0, weight_decay=0.1), range(1))
    optimizer = build(
        model, [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0}], lr=lr, weight_decay=0.1
    )
    train(model, optimizer, range(1))
    expected = start[0].weight + 0.5 * (full[0].weight - start[0].weight)
    torch.testing.assert_close(model[0].weight, expected)
    assert_same(model[2].state_dict(), start[2].state_dict())


@pytest.mark.parametrize("name", [name for name in BUILDERS if "kfac" not in name and "helm2" not in name])
def test_weight_decay_is_decoupled(name):
    start, plain, decayed = small_model(), small_model(), small_model()
    for model, weight_decay in [(plain, 0.0), (decayed, 0.1)]:
        train(model, BUILDERS[name](model, model.parameters(), lr=1.0, weight_decay=weight_decay), range(1))
    torch.testing.assert_close(decayed[0].weight, plain[0].weight - 0.1 * start[0].weight)


def test_a_scheduler_steers_it_also_after_a_resume(fresh):
    model, optimizer = fresh()
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step < 1))
    train(model, optimizer, range(1))
    optimizer.load_state_dict(optimizer.state_dict())
    scheduler.step()
    before = copy.deepcopy(model.state_dict())
    train(model, optimizer, range(1, 3))
    assert_same(model.state_dict(), before)


def test_each_hook_fires_once(fresh):
    model, optimizer = fresh()
    names = [
        "step_pre",
        "step_post",
        "state_dict_pre",
        "state_dict_post",
        "load_state_dict_pre",
        "load_state_dict_post",
    ]
    fired = []
    for name in names:
        getattr(optimizer, f"register_{name}_hook")(lambda *_, name=name: fired.append(name))
    train(model, optimizer, range(1))
    optimizer.load_state_dict(optimizer.state_dict())
    assert fired == names


def test_backward_through_a_graph_from_before_the_step_raises(fresh):
    model, optimizer = trained(fresh, 2)
    stale = model[2].weight.square().sum()
    optimizer.step(loss=1.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize(("first", "second"), [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_it_follows_a_model_that_is_converted_in_mid_run(fresh, device, first, second):
    model, optimizer = trained(fresh, 2, dtype=first)
    train(model.to(second), optimizer, range(2, 4))
    expected = trained(fresh, 4)[0].state_dict()
    # On a GPU, K-FAC multiplies float32 in TF32.
    tolerance = 1e-3 if device.type == "cuda" else 1e-4
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=tolerance, check_dtype=False)


def test_it_leaves_the_global_generator_alone(fresh):
    before = torch.get_rng_state()
    trained(fresh)
    assert_same(torch.get_rng_state(), before)


def test_autocast_around_the_step_changes_nothing(fresh, device):
    model, optimizer = fresh()
    loss = batch_loss(model, 0)
    loss.backward()
    with torch.autocast(device.type, torch.bfloat16):
        optimizer.step(loss=loss)
    assert_same(snapshot(model, optimizer), snapshot(*trained(fresh, 1)))


def test_a_grad_scaler_gives_the_unscaled_result_and_its_overflow_leaves_no_trace(fresh, device):
    model, optimizer = fresh()
    scaler = torch.amp.GradScaler(device.type)
    for step, blow_up in [(0, 1.0), (7, 1e38), (1, 1.0), (2, 1.0)]:
        optimizer.zero_grad()
        loss = batch_loss(model, step)
        scaler.scale(blow_up * loss).backward()
        scaler.step(optimizer, loss=loss)
        scaler.update()
    assert_same(snapshot(model, optimizer), snapshot(*trained(fresh)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("stop", [0, 2])
def test_resume_is_bit_exact_and_shares_nothing_with_the_dict(fresh, dtype, stop):
    model, optimizer = trained(fresh, stop, dtype=dtype)
    torch.save(snapshot(model, optimizer), file := io.BytesIO())
    file.seek(0)
    saved = torch.load(file, map_location="cpu", weights_only=True)
    untouched = copy.deepcopy(saved)
    model, optimizer = fresh(dtype=dtype)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    train(model, optimizer, range(stop, 5))
    assert_same(snapshot(model, optimizer), snapshot(*trained(fresh, 5, dtype=dtype)))
    assert_same(saved, untouched)
    entries = [pair for state in optimizer.state.values() for pair in state.items() if torch.is_tensor(pair[1])]
    narrow = {(name, value.dtype) for name, value in entries if value.dtype not in (torch.float32, torch.int64)}
    # Helm alone rounds an entry, and at random.
    is_helm = optimizer.param_groups[0].get("rule", "").startswith("helm2") and dtype.itemsize == 2
    assert narrow == ({("tensors/momentum", torch.bfloat16)} if is_helm else set())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_goes_on_as_the_original_would(fresh, duplicate):
    original = trained(fresh, 2)
    twin = duplicate(original)
    for pair in (twin, original):
        train(*pair, range(2, 4))
    assert_same(snapshot(*twin), snapshot(*original))


def test_distributed_checkpoint_can_allocate_the_state_without_counting_a_step(fresh):
    model, optimizer = fresh()
    empty = copy.deepcopy(get_optimizer_state_dict(model, optimizer))
    train(model, optimizer, range(2))
    saved = get_optimizer_state_dict(model, optimizer)
    assert {name: state.keys() for name, state in saved["state"].items()} == {
        n: s.keys() for n, s in empty["state"].items()
    }
    resumed, new = fresh()
    resumed.load_state_dict(model.state_dict())
    set_optimizer_state_dict(resumed, new, saved)
    train(resumed, new, range(2, 4))
    assert_same(resumed.state_dict(), trained(fresh, 4)[0].state_dict())


def state_dict_of(build, model):
    optimizer = build(model)
    train(model, optimizer, range(1))
    return optimizer.state_dict()


def newer(state_dict):
    return state_dict | {"param_groups": [group | {"format_version": 9} for group in state_dict["param_groups"]]}


@pytest.mark.parametrize(
    ("foreign", "message"),
    [
        (
            lambda build: state_dict_of(lambda model: torch.optim.AdamW(model.parameters()), small_model()),
            "not saved by (a torchlopt optimizer|MultiSteps)",
        ),
        (
            lambda build: state_dict_of(
                lambda model: learned(FUSED_RULES[0])(model, model.parameters()), small_model()
            ),
            "saved by the rule 'mlp:|not saved by MultiSteps",
        ),
        (lambda build: state_dict_of(build, nn.Linear(5, 3)), r"groups of \[2\] parameters"),
        (
            lambda build: state_dict_of(build, nn.Sequential(nn.Linear(5, 6), nn.Linear(6, 3))),
            r"parameter 0 of shape \(7, 5\)",
        ),
        (lambda build: newer(state_dict_of(build, small_model())), "format version 9"),
        (lambda build: small_model().state_dict(), "not an optimizer's state dict"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_refused_with_nothing_changed(build, fresh, foreign, message):
    model, optimizer = trained(fresh)
    before, state_dict = snapshot(model, optimizer), foreign(build)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state_dict)
    assert_same(snapshot(model, optimizer), before)


@pytest.mark.parametrize("kind", ["sparse", "complex"])
def test_an_unsupported_gradient_is_named_with_nothing_changed(build, kind):
    model, odd = small_model(), nn.Parameter(torch.ones(2, 2))
    optimizer = build(model, [*model.named_parameters(), ("odd", odd)])
    batch_loss(model, 0).backward()
    odd.grad_dtype = None
    if kind == "sparse" and isinstance(getattr(optimizer, "inner_opt", optimizer), Helm):
        pytest.skip("Helm takes sparse gradients")
    odd.grad = odd.detach().to_sparse() if kind == "sparse" else odd.detach().to(torch.complex64)
    before = snapshot(model, optimizer)
    with pytest.raises(ValueError, match=f"gradient of parameter 'odd' .*{kind}"):
        optimizer.step(loss=1.0)
    assert_same(snapshot(model, optimizer), before)


@pytest.mark.parametrize(
    ("setting", "value"), [("lr", -1.0), ("lr", None), ("weight_decay", float("nan")), ("nesterov", True)]
)
def test_a_group_setting_out_of_range_or_without_effect_is_named(fresh, setting, value):
    _, optimizer = fresh()
    with pytest.raises(ValueError, match=setting):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], setting: value})
    assert len(optimizer.param_groups) == 1


@pytest.mark.slow
def test_a_compiled_step_gives_the_eager_result_and_is_not_recompiled(fresh):
    torch.compiler.reset()
    results = []
    for compiled in (False, True):
        model, optimizer = fresh()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        step = torch.compile(optimizer.step, backend="aot_eager") if compiled else optimizer.step
        for number in range(6):
            optimizer.zero_grad()
            loss = batch_loss(model, number)
            loss.backward()
            with torch.compiler.set_stance("fail_on_recompile" if number > 2 else "default"):
                step(loss=loss.detach())
            scheduler.step()
        results.append(model.state_dict())
    assert_same(*results)
