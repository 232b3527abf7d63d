"""What Helm promises of tables, stacks, odd gradients, decay and the run's length."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn

import torchlopt
from tests.helpers import (
    HAND_MADE,
    HELM,
    HELM2,
    assert_same,
    looking_trained,
    randn,
    random_theta,
    seeded,
    small_model,
    snapshot,
    train,
)
from torchlopt import Helm
from torchlopt.learned.helm import whitening
from torchlopt.learned.helm.start import start_of

THETA = random_theta(HELM2)
either_path = pytest.mark.parametrize("fused", [True, False])


def helm(params, num_steps=None, **options):
    return Helm(params, num_steps, **{"weights": (HELM2, THETA)} | options)


def parameter(*shape, seed=0):
    return nn.Parameter(randn(*shape, seed=seed).float())


def step_with(optimizer, param, grad):
    param.grad = grad
    optimizer.step()


def step_sizes(optimizer, model, steps):
    found = []
    for step in steps:
        train(model, optimizer, [step])
        found.append(optimizer.stats["0.weight"]["step_size"])
    return found


def without_feedback():
    """Its step is the guess times the schedule."""
    return HELM2, {name: torch.zeros_like(value) for name, value in THETA.items()}


@either_path
@pytest.mark.parametrize("is_marked", [True, False])
@pytest.mark.parametrize(("is_sparse", "weight_decay"), [(False, 0), (True, None)])
def test_only_the_rows_that_are_looked_up_move(fused, is_marked, is_sparse, weight_decay):
    table = nn.Embedding(300, 4, sparse=is_sparse)
    optimizer = helm(table if is_marked else table.parameters(), weight_decay=weight_decay, fused=fused)
    for rows in ([0, 1], [1, 2], [7]):
        before = table.weight.detach().clone()
        optimizer.zero_grad()
        table(torch.tensor(rows)).square().sum().backward()
        optimizer.step()
        assert (table.weight != before).any(1).nonzero().flatten().tolist() == rows


@either_path
@pytest.mark.parametrize("is_trained", [True, False])
def test_its_own_decay_reaches_the_idle_rows_of_a_fresh_table_alone(fused, is_trained):
    table = nn.Embedding(300, 128)
    table.weight.data = (looking_trained if is_trained else randn)(300, 128).float()
    before = table.weight.detach().clone()
    table(torch.tensor([0])).sum().backward()
    (optimizer := helm(table, lr=20, weights=HAND_MADE, fused=fused)).step()
    stats = optimizer.stats["weight"]
    removed = stats["step_size"] * stats["weight_decay"]
    assert removed > 1e-5
    expected = before if is_trained else before - removed * before * (2 / before).square().clamp_max(1)
    torch.testing.assert_close(table.weight[1:], expected[1:], rtol=1e-6, atol=0)


@either_path
def test_a_matrix_keeps_the_rows_that_never_get_a_gradient(fused):
    param = parameter(40, 30)
    optimizer = helm([param], weight_decay=0, fused=fused)
    for step in range(12):
        step_with(optimizer, param, randn(40, 30, seed=step).float() * (torch.arange(40) % 2)[:, None])
    assert (param != parameter(40, 30)).any(1).tolist() == [False, True] * 20


@either_path
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "options"),
    [((300, 140), {"embedding": True}), ((300, 1), {"embedding": True}), ((900, 6), {}), ((20, 6), {})],
)
@pytest.mark.parametrize("weight_decay", [0, 0.1])
def test_sparse_gradients_give_what_dense_ones_do(fused, dtype, shape, options, weight_decay):
    results = []
    for is_sparse in (True, False):
        table, empty, other = nn.Parameter(randn(*shape).to(dtype)), parameter(0), parameter(5)
        groups = [{"params": [empty, other]}, {"params": [table], **options}]
        optimizer = helm(groups, weight_decay=weight_decay, fused=fused)
        for step in range(6):
            rows = torch.randperm(shape[0], generator=seeded(step))[: 0 if step == 3 else 9]
            # Listed twice and out of order, as an embedding's backward pass leaves them.
            halves = (randn(len(rows), shape[1], seed=step).to(dtype) / 2).repeat(2, 1)
            grad = torch.sparse_coo_tensor(rows.repeat(2)[None], halves, shape, check_invariants=True)
            empty.grad, other.grad = torch.zeros(0), randn(5, seed=step).float()
            step_with(optimizer, table, grad if is_sparse and step != 4 else grad.to_dense())
        results.append([table.float(), other])
    assert not torch.equal(results[0][0], randn(*shape).to(dtype).float())
    torch.testing.assert_close(*results, rtol=0, atol=1e-5 if dtype is torch.float32 else 0.02)


@either_path
@pytest.mark.parametrize("fault", ["nan", "outside"])
def test_a_bad_sparse_gradient_changes_nothing(fused, fault):
    table = nn.Embedding(10, 2)
    optimizer = helm(table, fused=fused)

    def step(row, value):
        grad = torch.sparse_coo_tensor([[row]], [[value, 1.0]], (10, 2), check_invariants=False)
        step_with(optimizer, table.weight, grad)

    step(3, 1.0)
    before = snapshot(table, optimizer)
    with pytest.warns(match="skipped") if fault == "nan" else pytest.raises(ValueError, match="outside its table"):
        step(*((3, math.nan) if fault == "nan" else (10, 1.0)))
    assert_same(snapshot(table, optimizer), before)


@pytest.mark.parametrize("shape", [(100_000, 16), (5000, 8), (50, 768), (1000, 2)])
def test_a_tables_state_is_smaller_than_adamws(shape):
    table = nn.Embedding(*shape)
    step_with(optimizer := helm(table), table.weight, torch.ones(shape))
    assert sum(entry.numel() for entry in optimizer.state[table.weight].values()) < 2 * table.weight.numel()


def test_a_module_shows_its_kinds_and_gpt_2_needs_less_state_than_with_adamw():
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=12))
    optimizer = helm(model)
    marks = {name: group for group in optimizer.param_groups for name in group["param_names"]}
    assert [marks[f"transformer.{name}.weight"]["output"] for name in ("wte", "wpe")] == [True, False]
    _, state = optimizer._initial_state(torchlopt.optim.groups.members_of(optimizer.param_groups))
    size = sum(entry.numel() for entries in state.own.values() for entry in entries.values())
    assert 1 < size / sum(param.numel() for param in model.parameters()) < 1.6


@either_path
def test_each_of_a_stack_is_whitened_alone_and_an_idle_one_rests(fused):
    stack, alone = parameter(3, 6, 9), parameter(6, 9)
    options = {"weights": without_feedback(), "weight_decay": 0, "fused": fused}
    optimizers = helm(nn.ParameterList([stack]), **options), helm([alone], **options)
    for step in range(4):
        grad, before = randn(6, 9, seed=step).float(), [stack.detach().clone(), alone.detach().clone()]
        # The tensor's mean gradient keeps its proportion to the first's.
        step_with(optimizers[0], stack, torch.stack([grad, 5 * grad.flip(0, 1), 0 * grad]))
        step_with(optimizers[1], alone, grad)
        changes = [
            (param - old) / next(iter(optimizer.stats.values()))["step_size"]
            for param, old, optimizer in zip((stack, alone), before, optimizers, strict=True)
        ]
        expected = torch.stack([changes[1], changes[1].flip(0, 1), 0 * grad])
        torch.testing.assert_close(changes[0], expected, rtol=0, atol=2e-3)


def test_the_first_direction_is_the_gradient_between_its_inverse_roots():
    param, grad = nn.Parameter(torch.zeros(4, 6, dtype=torch.float64)), randn(4, 6, seed=1)
    step_with(optimizer := helm([param], weights=without_feedback()), param, grad)

    def inverse_root(gram):
        values, vectors = torch.linalg.eigh(gram / gram.diagonal().mean())
        return vectors * (values + 0.003).rsqrt() @ vectors.T

    expected = inverse_root(grad @ grad.T) @ grad @ inverse_root(grad.T @ grad)
    expected *= -optimizer.stats["0"]["step_size"] / expected.square().mean().sqrt()
    assert (param - expected).norm() < 0.05 * expected.norm()


def fit(fused, factor):
    param, target = parameter(8, 8), randn(8, 8, seed=1).float()
    optimizer = helm([param], 200, weights=HAND_MADE, lr=3, weight_decay=0, fused=fused)
    for step in range(200):
        step_with(optimizer, param, (param.detach() - target) * factor(step))
    return (param - target).square().mean().item()


@either_path
@pytest.mark.parametrize("spike", [0, 1, 50])
def test_one_huge_batch_does_not_stall_it(fused, spike):
    assert fit(fused, lambda step: 1e14 if step == spike else 1) < 1e-3


@either_path
@pytest.mark.parametrize("factor", [2.0**-90, 2.0**40])
def test_the_scale_of_the_loss_does_not_matter(fused, factor):
    assert fit(fused, lambda _: factor) < 1e-3


@either_path
@pytest.mark.parametrize("shape", [(6, 5), (7,), (200, 3)])
def test_weight_decay_is_adamws_at_the_step_size_that_it_shows(fused, shape):
    param, expected = parameter(*shape), parameter(*shape)
    optimizer = helm([{"params": [param], "embedding": shape[0] > 99}], lr=0.5, weight_decay=0.3, fused=fused)
    for weight_decay in (0.3, 0.3, 2, 0):
        optimizer.param_groups[0]["weight_decay"] = weight_decay
        step_with(optimizer, param, torch.zeros(shape))
        stats = optimizer.stats["0"]
        step_with(torch.optim.AdamW([expected], stats["step_size"], weight_decay=weight_decay), expected, param.grad)
        assert stats["weight_decay"] == pytest.approx(weight_decay)
    assert not torch.allclose(param, parameter(*shape), rtol=1e-4)
    torch.testing.assert_close(param, expected)


def test_stats_give_the_size_of_a_matrixs_change():
    model = small_model()
    optimizer = helm(model, lr=0.5, weight_decay=0)
    assert optimizer.stats == {}
    train(model, optimizer, range(1))
    change = (model[0].weight - small_model()[0].weight).square().mean().sqrt()
    assert optimizer.stats.keys() == dict(model.named_parameters()).keys()
    assert optimizer.stats["0.weight"]["step_size"] == pytest.approx(change.item(), rel=1e-4)


@either_path
def test_finish_in_falls_linearly_from_where_it_is_and_can_go_on_after_the_end(fused):
    optimizer = helm(model := small_model(), weights=without_feedback(), fused=fused)
    open_ended = step_sizes(optimizer, model, range(40))
    assert all(0.98 < later / earlier < 1 for earlier, later in itertools.pairwise(open_ended[8:]))
    optimizer.finish_in(8)
    falling = step_sizes(optimizer, model, range(4))
    optimizer.finish_in(4)
    falling += step_sizes(optimizer, model, range(4))
    assert falling == pytest.approx([open_ended[-1] * left / 8 for left in range(8, 0, -1)], rel=0.01)
    with pytest.warns(match="Helm has passed the 48 steps.*finish_in"):
        assert step_sizes(optimizer, model, range(1))[0] < falling[-1]
    optimizer.finish_in(100)
    assert step_sizes(optimizer, model, range(1))[0] > 0.5 * open_ended[-1]


def test_finish_in_before_the_first_step_is_num_steps():
    told, planned = helm(first := small_model(), 12), helm(second := small_model(), 500)
    planned.finish_in(12)
    train(first, told, range(12))
    train(second, planned, range(12))
    assert_same(snapshot(first, told), snapshot(second, planned))


@pytest.mark.parametrize(("given", "end"), [(None, 15), (20, 15), (12, 12), (60, 60)])
def test_a_resumed_run_follows_a_new_num_steps_and_otherwise_the_saved_plan(given, end):
    saved = helm(model := small_model(), 20, weights=without_feedback())
    train(model, saved, range(10))
    saved.finish_in(5)
    resumed = helm(model, given, weights=without_feedback())
    resumed.load_state_dict(copy.deepcopy(saved.state_dict()))
    first, second = step_sizes(resumed, model, range(2))
    assert first / (first - second) == pytest.approx(end - 10, rel=1e-3)


@pytest.mark.parametrize("steps", [0, -3, 2.5, None])
def test_finish_in_needs_a_count(steps):
    with pytest.raises((ValueError, TypeError), match="steps"):
        helm(small_model()).finish_in(steps)


def test_weights_of_helm_v1_are_refused():
    with pytest.raises(ValueError, match="Give them to LearnedOptimizer"):
        Helm(small_model(), 10, weights=(HELM, random_theta(HELM)))


def padded(values):
    nn.init.normal_(values)[0] = 0


def sparse(values):
    nn.init.sparse_(values, 0.8)


INITIALISERS = nn.init.normal_, nn.init.kaiming_uniform_, nn.init.uniform_, nn.init.orthogonal_, nn.init.trunc_normal_


@pytest.mark.parametrize("shape", [(64, 64), (2, 768), (3000, 16), (300, 1000)])
@pytest.mark.parametrize("initialise", [*INITIALISERS, nn.init.zeros_, nn.init.ones_, nn.init.eye_, padded, sparse])
def test_no_usual_initialiser_looks_trained(shape, initialise):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        initialise(values := torch.empty(shape))
    assert start_of(values).correlation < 5


def test_trained_matrices_start_with_far_smaller_steps_and_decay_and_a_new_head_does_not():
    def first_steps(shared_directions):
        model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128), nn.Linear(128, 3))
        for seed, layer in enumerate(model):
            layer.weight.data = randn(*layer.weight.shape, seed=seed).float() / 20
            if seed < 2:
                layer.weight.data += shared_directions * randn(128, 4, seed=5).float() @ randn(4, 128, seed=6).float()
        model(torch.ones(128)).sum().backward()
        (optimizer := helm(model, epochs=1, weights=HAND_MADE)).step()
        return [optimizer.stats[f"{layer}.weight"] for layer in (0, 2)]

    (fresh, head), (trained, new_head) = first_steps(0), first_steps(0.01)
    assert trained["step_size"] < fresh["step_size"] / 10
    assert trained["weight_decay"] < fresh["weight_decay"] / 5
    assert new_head["step_size"] == pytest.approx(head["step_size"], rel=0.2)


@either_path
@pytest.mark.parametrize("kind", [nn.Embedding, nn.Linear])
@pytest.mark.parametrize("weight_decay", [None, 0.1])
def test_a_decay_takes_the_same_share_of_a_trained_tensor_with_large_entries(fused, kind, weight_decay):
    def share_removed(scale):
        weight = (layer := kind(128, 128)).weight
        weight.data = scale * looking_trained(128, 128).float()
        weight.grad = randn(128, 128, seed=3).float()
        (optimizer := helm(layer, weight_decay=weight_decay, weights=HAND_MADE, fused=fused)).step()
        return optimizer.stats["weight"]["step_size"] * optimizer.stats["weight"]["weight_decay"]

    assert share_removed(10) == pytest.approx(share_removed(0.1), rel=0.01)


@either_path
def test_only_hidden_matrices_start_with_the_strong_decay(fused):
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
    for param in model.parameters():
        param.data, param.grad = randn(*param.shape).float(), randn(*param.shape, seed=1).float()
    (optimizer := helm(model, weights=HAND_MADE, fused=fused)).step()
    found = {name: stats["weight_decay"] for name, stats in optimizer.stats.items()}
    assert found == pytest.approx(
        dict.fromkeys(found, 0) | {"0.weight": 0.011, "1.weight": 0.75, "3.weight": 0.075}, rel=0.01
    )


@either_path
@pytest.mark.parametrize(("layers", "factor"), [(38, 1), (158, 1 / 2), (400, 6**-0.5)])
def test_a_deep_model_takes_smaller_steps_but_for_its_table_and_its_head(fused, layers, factor):
    def first_steps(layers):
        model = nn.Sequential(nn.Embedding(4, 16), *(nn.Linear(16, 16) for _ in range(layers + 1)))
        for param in model.parameters():
            param.data, param.grad = randn(*param.shape).float(), randn(*param.shape, seed=1).float()
        (optimizer := Helm(model, weights=HAND_MADE, fused=fused)).step()
        return [optimizer.stats[name]["step_size"] for name in ("0.weight", f"{layers + 1}.weight", "1.weight")]

    table, head, hidden = first_steps(1)
    assert first_steps(layers) == pytest.approx([table, head, factor * hidden], rel=1e-5)


@either_path
@pytest.mark.parametrize("is_tied", [True, False])
def test_positions_keep_pace_with_tied_tokens(fused, is_tied):
    model = nn.ModuleDict({"tokens": nn.Embedding(300, 128), "positions": nn.Embedding(8, 128)})
    model["head"] = nn.Linear(128, 300, bias=False)
    if is_tied:
        model["head"].weight = model["tokens"].weight
    for param in model.parameters():
        # With small entries, the bound by their size would hold the tokens back.
        param.data, param.grad = (
            (1 if is_tied else 0.02) * randn(*param.shape).float(),
            randn(*param.shape, seed=1).float(),
        )
    (optimizer := helm(model, weights=HAND_MADE, fused=fused)).step()
    tokens, positions = (optimizer.stats[f"{name}.weight"]["step_size"] for name in ("tokens", "positions"))
    assert positions == pytest.approx(tokens, rel=0.05)
    if not is_tied:
        assert tokens > 4 * optimizer.stats["head.weight"]["step_size"]


@either_path
def test_a_hidden_matrixs_first_step_goes_as_one_over_its_width(fused):
    def first_step(width):
        param = nn.Parameter(randn(width, width).float() / math.sqrt(width))
        step_with(optimizer := helm([("w", param)], weights=HAND_MADE, fused=fused), param, torch.ones_like(param))
        return optimizer.stats["w"]["step_size"]

    assert first_step(512) == pytest.approx(first_step(256) / 2, rel=0.02)


@pytest.mark.parametrize("method", ["step_", "update"])
def test_the_state_of_another_shape_is_refused(method):
    transform, param = HELM2.opt_fn(THETA), torch.ones(4, 6)
    with pytest.raises(ValueError, match=r"does not belong to a parameter of shape \(4, 6\)"):
        getattr(transform, method)(param, transform.init(torch.ones(6, 4), num_steps=5), param)


def block_diagonal(matrix):
    block = torch.arange(len(matrix)) // 128
    return matrix * (block[:, None] == block)


def dense_inverse_root(moments, damping):
    values, vectors = torch.linalg.eigh(moments / moments.diagonal().mean())
    return vectors * (values + damping) ** -0.5 @ vectors.T


def test_its_factors_are_the_damped_inverse_roots_of_each_sides_blocks():
    rows, columns = 134, 260
    transform, param = HELM2.opt_fn(without_feedback()[1]), randn(rows, columns)
    state, left, right, roots = transform.init(param), 0, 0, (torch.eye(rows).double(), torch.eye(columns).double())
    for step in range(3):
        grad = randn(rows, 9) @ randn(9, columns, seed=step) + 2 * randn(rows, columns, seed=step)
        grad /= grad.abs().mean()
        _, state = transform.update(grad, state, param)
        left += (block_diagonal(grad @ roots[1] @ roots[1] @ grad.T) / columns - left) / (step + 1)
        right += (block_diagonal(grad.T @ roots[0] @ roots[0] @ grad) / rows - right) / (step + 1)
        roots = dense_inverse_root(left, 0.003), dense_inverse_root(right, 0.003)
    probe = randn(rows, columns, seed=9)
    expected = roots[0] @ probe @ roots[1]
    found = whitening.whiten(state["tensors"]["left"][1], state["tensors"]["right"][1], probe[None])[0]
    # Each root is within 5%.
    assert (found - expected).norm() < 0.1 * expected.norm()
    assert (probe * expected.norm() / probe.norm() - expected).norm() > 0.3 * expected.norm()
