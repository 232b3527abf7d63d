"""The curvature as an object, against dense algebra and curvlinops."""

import copy
import itertools
import sys

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.helpers import assert_same, randn, seeded, small_model
from tests.kfac.forms import Apply, built, close, dense_curvature
from tests.kfac.test_drop_in import batch, train
from torchlopt import KFAC, kfac
from torchlopt.kfac.fitted import progress


def flat(vector):
    return torch.cat([value.flatten() for value in vector.values()])


def some_vector(model):
    return {name: randn(*param.shape, seed=7) for name, param in model.named_parameters() if param.requires_grad}


def exact(model, x, y, loss="mse", sizes=None, **settings):
    batches = zip(x.split(sizes or len(x)), y.split(sizes or len(x)), strict=True)
    return kfac.fit_curvature(model, batches, loss, "ggn_exact", **settings)


def dense_blocks(model, x, loss_of, *layers):
    return torch.block_diag(*(dense_curvature(model, x, loss_of, names) for names in layers))


def assert_is(curvature, matrix, model):
    vector, damped = some_vector(model), matrix + 0.3 * torch.eye(len(matrix), dtype=matrix.dtype)
    values, basis = torch.linalg.eigh(damped)
    for power in (1, -1, 0.5):
        close(
            flat(curvature.multiply(vector, damping=0.3, power=power)), basis * values**power @ basis.T @ flat(vector)
        )
    close(curvature.logdet(damping=0.3), damped.logdet())


def deep_linear():
    return built(lambda: nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3)))


LAYERS = ["0.weight", "0.bias"], ["1.weight", "1.bias"]


@pytest.mark.parametrize("block", [kfac.Kronecker, kfac.EKFAC, kfac.Full])
@pytest.mark.parametrize(("reduction", "divisor"), [("mean", 27), ("sum", 1), ("batchmean", 9)])
def test_a_linear_network_has_its_dense_blocks_whatever_the_batches(block, reduction, divisor, tmp_path):
    model, x, y = deep_linear(), randn(9, 5), randn(9, 3)
    curvature = exact(model, x, y, sizes=[5, 1, 3], reduction=reduction, layer_tag_to_block_cls={"dense": block})
    matrix = dense_blocks(model, x, lambda z: (z - y).square().sum() / divisor, *LAYERS)
    assert_is(curvature, matrix, model)
    curvature.save(tmp_path / "curvature.safetensors")
    assert_is(kfac.FittedCurvature.load(tmp_path / "curvature.safetensors"), matrix, model)


@pytest.mark.parametrize("mode", ["ggn_exact", "fisher_empirical"])
@pytest.mark.parametrize("block", [kfac.Kronecker, kfac.EKFAC])
def test_unequal_batches_with_ignored_labels_give_the_result_of_one(block, mode):
    model = built(lambda: nn.Sequential(nn.Linear(5, 4), nn.PReLU(), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3)))
    (x, y), before = batch(rows=12), [buffer.clone() for buffer in model.buffers()]
    y[5] = -100
    options = {"layer_tag_to_block_cls": {"dense": block}, "robust_curvature": True}
    one, several = (
        kfac.fit_curvature(model, zip(x.split(n), y.split(n), strict=True), estimation_mode=mode, **options)
        for n in (12, [5, 1, 0, 6])
    )
    close(*(each.multiply(some_vector(model), 0.1, -1) for each in (one, several)), 1e-8)
    assert_same(list(model.buffers()), before)
    assert model[3].training
    assert all(param.grad is None for param in model.parameters())


def test_samples_have_the_inverse_as_their_covariance():
    model, x, y, key = built(lambda: nn.Linear(2, 2)), randn(9, 2), randn(9, 2), seeded()
    curvature = exact(model, x, y)
    draws = torch.stack([flat(curvature.sample(key, damping=0.3)) for _ in range(3000)])
    precision = dense_curvature(model, x, lambda z: F.mse_loss(z, y), ["weight", "bias"]) + 0.3 * torch.eye(6)
    close(draws.T @ draws / 3000 @ precision, torch.eye(6).double(), 0.1)


def test_the_factors_come_by_layer():
    model, x = deep_linear(), randn(9, 5)
    factors, rows = exact(model, x, randn(9, 3)).factors, F.pad(x, (0, 1), value=1)
    assert list(factors) == ["0.weight", "1.weight"]
    close(factors["0.weight"]["A"][0], rows.T @ rows / 9)
    close(factors["1.weight"]["G"][0], 2 / 3 * torch.eye(3).double())


@pytest.mark.parametrize("method", ["classic", "normalized"])
def test_an_optimizer_hands_out_a_copy_of_its_curvature(method):
    model, (x, _) = built(lambda: nn.Sequential(nn.Linear(5, 4, False), nn.Linear(4, 3, False))), batch()
    optimizer = KFAC(model, 0.0, loss="mse", estimation_mode="ggn_exact", method=method)
    with pytest.raises(RuntimeError, match="Take a step first"):
        optimizer.curvature()

    def backward(model, _, x, y):
        model(x).square().mean().backward()

    train(model, optimizer, backward, range(1))
    curvature = optimizer.curvature()
    train(model, optimizer, backward, range(1, 3))
    assert_is(curvature, dense_blocks(model, x, lambda z: z.square().mean(), ["0.weight"], ["1.weight"]), model)


def mlp():
    return nn.Sequential(nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, 3)), randn(10, 5)


def convnet():
    layers = nn.Conv2d(2, 3, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(3, 4, 2, 2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 3)), randn(10, 2, 8, 8)


@pytest.mark.parametrize("make", [mlp, convnet])
@pytest.mark.parametrize("criterion", [nn.MSELoss(), nn.CrossEntropyLoss()])
@pytest.mark.parametrize("block", [kfac.Kronecker, kfac.EKFAC])
def test_it_matches_curvlinops(make, criterion, block):
    curvlinops = pytest.importorskip("curvlinops")
    model, x = built(lambda: make()[0]), make()[1]
    y = randn(10, 3) if isinstance(criterion, nn.MSELoss) else batch(rows=10)[1]
    kind = curvlinops.KFACLinearOperator if block is kfac.Kronecker else curvlinops.EKFACLinearOperator
    batches, vector = [(x[:7], y[:7]), (x[7:], y[7:])], some_vector(model)
    theirs = kind(
        model, criterion, list(model.parameters()), batches, fisher_type="type-2", separate_weight_and_bias=False
    )
    ours = kfac.fit_curvature(
        model, batches, criterion, "ggn_exact", layer_tag_to_block_cls={"dense": block, "conv": block}
    )
    close(flat(ours.multiply(vector)), theirs @ flat(vector), 1e-8)


def relative_error(found, expected):
    return float((found.double() - expected).norm() / expected.norm())


@pytest.mark.parametrize("positions", [1, 3, 200])
def test_a_wide_layer_in_float32_has_the_factors_and_scales_of_its_rows(positions):
    model, count = built(lambda: nn.Linear(300, 270)).float(), 600 // positions
    x, y = randn(count, positions, 300).float(), randn(count, positions, 270, seed=1).float()
    batches = list(zip(x.split([count - 1, 1]), y.split([count - 1, 1]), strict=True))
    options = {"reduction": "sum", "layer_tag_to_block_cls": {"dense": kfac.EKFAC}}
    found = kfac.fit_curvature(model, batches, "mse", "fisher_empirical", **options).factors["weight"]
    a, d = F.pad(x, (0, 1), value=1).double(), 2 * (model(x).detach() - y).double()
    rows, outputs = a.flatten(0, 1), d.flatten(0, 1)
    assert relative_error(found["A"][0], rows.T @ rows / 600) < 1e-6
    assert relative_error(found["G"][0], outputs.T @ outputs) < 1e-6
    pairs = zip(d @ found["G_vectors"].double(), a @ found["A_vectors"].double(), strict=True)
    assert relative_error(found["scales"][0], sum((left.T @ right).square() for left, right in pairs)) < 1e-5


class Wide(nn.Module):
    """Its layers are large enough for oneDNN in float32. In float64 they run as they are written."""

    def __init__(self, use):
        super().__init__()
        self.first, self.second, self.use = nn.Linear(256, 256), nn.Linear(256, 256), use

    def forward(self, x):
        return self.use(self.second, self.first(x).tanh())


def with_its_derivative(layer, h):
    y = layer(h).tanh()
    return y + torch.autograd.grad(y.sum(), h, create_graph=True)[0]


@pytest.mark.filterwarnings("ignore:The parameter")
@pytest.mark.parametrize(
    "use",
    [
        lambda layer, h: layer(h).mul_(2).tanh_(),
        lambda layer, h: torch.addmm(layer.bias, h.flatten(0, 1), layer.weight.T).view_as(h),
        lambda layer, h: F.linear(h, 2 * layer.weight, 3 * layer.bias),
        lambda layer, h: checkpoint(layer, h, use_reentrant=False),
        lambda layer, h: torch.vmap(lambda scale: scale * layer(h))(h.new_ones(2)).sum(0),
        with_its_derivative,
    ],
    ids=["in place", "addmm", "derived weight", "checkpoint", "vmap", "derivative"],
)
def test_large_layers_in_float32_have_the_factors_of_float64(use):
    model, x, y = built(lambda: Wide(use)), randn(8, 40, 256), randn(8, 40, 256, seed=1)
    expected = kfac.fit_curvature(model, [(x, y)], "mse", "fisher_empirical").factors
    found = kfac.fit_curvature(
        copy.deepcopy(model).float(), [(x.float(), y.float())], "mse", "fisher_empirical"
    ).factors
    for layer, name in itertools.product(expected, "AG"):
        assert relative_error(found[layer][name], expected[layer][name]) < 1e-5


def test_an_inverse_in_float32_is_as_accurate_as_its_factors():
    model, x = built(lambda: nn.Linear(300, 2, bias=False)).float(), randn(2000, 300).relu().float()
    curvature, vector = exact(model, x, torch.zeros(2000, 2)), randn(2, 300, seed=1)
    expected = torch.linalg.solve(x.double().T @ x.double() / 2000 + 1e-6 * torch.eye(300), vector.T).T
    assert relative_error(curvature.multiply({"weight": vector}, 1e-6, -1)["weight"], expected) < 3e-6


def test_a_layer_that_no_batch_reaches_has_a_block_of_zeros():
    model = built(lambda: Wide(lambda layer, h: h))
    curvature = exact(model, randn(2, 256), randn(2, 256), layer_tag_to_block_cls={"dense": kfac.EKFAC})
    vector = some_vector(model)
    close(curvature.multiply(vector, damping=0.5, power=-1)["second.weight"], 2 * vector["second.weight"])


def test_a_bar_counts_the_batches_of_each_pass(capsys):
    options = {"progress": True, "layer_tag_to_block_cls": {"dense": kfac.EKFAC}}
    exact(deep_linear(), randn(9, 5), randn(9, 3), sizes=3, **options)
    out, err = capsys.readouterr()
    last = [line.split("\r")[-1].split(",")[0] for line in err.split("\n")]
    assert last == [f"{title}: [{'#' * 20}] 3/3 batches" for title in ("Factors", "Eigenvalues")] + [""]
    assert not out


@pytest.mark.parametrize(
    ("choice", "is_terminal", "tick", "is_shown"),
    [(None, True, 1, True), (None, True, 0, False), (None, False, 1, False), (False, True, 1, False)],
)
def test_by_default_only_a_long_fit_on_a_terminal_has_a_bar(choice, is_terminal, tick, is_shown, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(progress, "monotonic", itertools.count(0, tick).__next__)
    exact(deep_linear(), randn(9, 5), randn(9, 3), sizes=3, progress=choice)
    shown = capsys.readouterr().err
    assert "Factors: 3 batches" in shown if is_shown else not shown


def fitted():
    return exact(deep_linear(), randn(9, 5), randn(9, 3))


def changed(**entries):
    return {name: each for name, each in (some_vector(deep_linear()) | entries).items() if each is not None}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fitted().multiply(changed(**{"1.bias": None})), "no entry '1.bias'"),
        (lambda: fitted().multiply(changed(**{"0.weight": randn(5, 4)})), r"'0.weight' .*\(4, 5\), got \(5, 4\)"),
        (lambda: fitted().multiply(changed(other=randn(1))), "'other' is no parameter"),
        (lambda: fitted().multiply(randn(39)), "must be a dict"),
        (lambda: fitted().multiply(changed(), damping=-0.1), "damping .*-0.1"),
        (lambda: fitted().logdet(damping=-0.1), "damping .*-0.1"),
        (lambda: fitted().sample(seeded(), damping=-0.1), "damping .*-0.1"),
        (lambda: fitted().multiply(changed(), power=-1), "'0.weight' is singular"),
        (lambda: kfac.fit_curvature(small_model(), []), "batches is empty"),
        (lambda: kfac.fit_curvature(small_model(), [torch.ones(2, 5)]), r"pair \(x, y\)"),
        (lambda: exact(deep_linear(), randn(9, 5), randn(9)), r"Targets of shape \(9,\)"),
        (lambda: exact(deep_linear(), randn(9, 5) * torch.inf, randn(9, 3)), "not finite"),
        (lambda: kfac.fit_curvature(small_model(), [], damping=1), "unknown argument 'damping'"),
        (lambda: kfac.fit_curvature(small_model(), [], progress="no"), "progress must be .*'no'"),
        (lambda: kfac.fit_curvature(Apply(print), []), "No parameter"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    "damage", [{"0/A": None}, {"0/G": torch.ones(1, 2, 2)}, {"1/G": torch.full((1, 3), torch.nan)}]
)
def test_a_damaged_file_is_refused(damage, tmp_path):
    fitted().save(path := tmp_path / "curvature.safetensors")
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert (metadata["format"], metadata["format_version"]) == ("torchlopt-curvature", "1")
    tensors = {name: each for name, each in (safetensors.torch.load_file(path) | damage).items() if each is not None}
    safetensors.torch.save_file(tensors, path := tmp_path / "damaged", metadata)
    with pytest.raises(ValueError, match=r"Cannot load .*damaged"):
        kfac.FittedCurvature.load(path)
