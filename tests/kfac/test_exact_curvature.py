"""`exact_curvature` against dense matrices of the loss on all rows at once."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import hessian, jacobian

from tests.helpers import randn, seeded
from tests.kfac.forms import built
from torchlopt import KFAC, kfac

X, REALS = randn(9, 4, 2), randn(9, 3)
LABELS = torch.tensor([-100, -100, 0, 2, -100, 1, 1, 0, 2])
WEIGHTED = nn.CrossEntropyLoss(torch.tensor([1, 2, 5.0]).double(), label_smoothing=0.1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.attention = nn.LSTM(2, 2, batch_first=True), nn.MultiheadAttention(2, 1, batch_first=True)
        self.head, self.unused = nn.Linear(2, 3), nn.Parameter(torch.ones(2))
        self.head.bias.requires_grad_(False)

    def forward(self, x):
        x = self.lstm(x)[0]
        return self.head(self.attention(x, x, x, need_weights=False)[0].mean(1))


class OwnLoss(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.net, self.loss = convnet(), loss

    def forward(self, x, y):
        return self.loss(self.net(x), y)


def convnet():
    return nn.Sequential(nn.Conv1d(4, 2, 1), nn.BatchNorm1d(2), nn.Tanh(), nn.Dropout(), nn.Flatten(), nn.Linear(4, 3))


def batches(y):
    """Unequal, with one that is empty, and a first in which `LABELS` are all ignored."""
    return list(zip(*(each.split([2, 0, 3, 4]) for each in (X, y)), strict=True))


def flat(vector):
    return torch.cat([each.flatten() for each in vector.values()])


def trained(model):
    return {name: param.detach() for name, param in model.named_parameters() if param.requires_grad}


def dense(model, loss, kind):
    params = trained(model)

    def outputs(point):
        parts = point.split([each.numel() for each in params.values()])
        own = {name: part.view_as(params[name]) for name, part in zip(params, parts, strict=True)}
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return torch.func.functional_call(model.eval(), own, X).flatten()

    def of_outputs(z):
        return loss(z.view(len(X), -1))

    if kind == "hessian":
        return hessian(lambda point: of_outputs(outputs(point)), flat(params))
    slopes = jacobian(outputs, flat(params))
    return slopes.T @ hessian(of_outputs, outputs(flat(params))) @ slopes


@pytest.mark.parametrize("kind", ["ggn", "hessian"])
@pytest.mark.parametrize(
    ("make", "options", "y", "loss"),
    [
        (convnet, {}, LABELS, F.cross_entropy),
        (convnet, {"loss": WEIGHTED}, LABELS, WEIGHTED),
        (convnet, {"loss": "mse", "reduction": "sum"}, REALS, nn.MSELoss(reduction="sum")),
        (convnet, {"loss": "mse", "reduction": "batchmean"}, REALS, lambda z, y: 3 * F.mse_loss(z, y)),
        (convnet, {"loss": "huber"}, REALS, F.huber_loss),
        (convnet, {"loss": "binary_cross_entropy"}, REALS.sigmoid(), F.binary_cross_entropy_with_logits),
        (Recurrent, {"loss": "mse"}, REALS, F.mse_loss),
    ],
)
def test_a_product_is_the_dense_matrixs(make, options, y, loss, kind):
    vector = trained(model := built(make))
    found = kfac.exact_curvature(model, iter(batches(y)), kind=kind, **options).multiply(vector, damping=0.3)
    assert (model.training, {param.grad for param in model.parameters()}) == (True, {None})
    wanted = dense(model, lambda z: loss(z, y), kind) @ flat(vector) + 0.3 * flat(vector)
    torch.testing.assert_close(flat(found), wanted, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("kind", "loss", "y"),
    [
        ("ggn", F.cross_entropy, LABELS),
        ("hessian", F.cross_entropy, LABELS),
        ("hessian", lambda z, y: (z * y).cos().mean(), REALS),
    ],
)
def test_a_model_may_return_its_own_loss(kind, loss, y):
    vector = trained(model := built(lambda: OwnLoss(loss)))
    own = [({"x": x, "y": part}, None) for x, part in batches(y)]
    found = kfac.exact_curvature(model, own, kind=kind).multiply(vector)
    torch.testing.assert_close(
        flat(found), dense(model.net, lambda z: loss(z, y), kind) @ flat(vector), rtol=0, atol=1e-10
    )


@pytest.mark.parametrize(
    ("last", "options", "y", "loss"),
    [
        (nn.LogSoftmax(1), {"loss": "nll"}, LABELS, F.nll_loss),
        (nn.Identity(), {"loss": nn.SoftMarginLoss()}, REALS.sign(), F.soft_margin_loss),
    ],
)
def test_the_hessian_is_of_the_loss_itself(last, options, y, loss):
    vector = trained(model := built(lambda: nn.Sequential(convnet(), last)))
    found = kfac.exact_curvature(model, batches(y), kind="hessian", **options).multiply(vector)
    torch.testing.assert_close(
        flat(found), dense(model, lambda z: loss(z, y), "hessian") @ flat(vector), rtol=0, atol=1e-10
    )


@pytest.mark.parametrize("scale", [1, 1e-200, 0])
@pytest.mark.parametrize("is_preconditioned", [False, True])
def test_a_solve_is_the_dense_one_at_any_scale(is_preconditioned, scale):
    vector = trained(model := built(convnet))
    fitted = kfac.fit_curvature(model, batches(REALS), "mse", "ggn_exact") if is_preconditioned else None
    scaled = {name: scale * each for name, each in vector.items()}
    found = kfac.exact_curvature(model, batches(REALS), "mse").solve(scaled, 0.1, fitted, 1e-12)
    matrix = dense(model, lambda z: F.mse_loss(z, REALS), "ggn")
    wanted = torch.linalg.solve(matrix + 0.1 * torch.eye(len(matrix)).double(), flat(vector))
    torch.testing.assert_close(flat(found), scale * wanted, rtol=0, atol=1e-10 * scale)


def test_where_kfac_is_exact_it_solves_in_one_iteration():
    vector, data = trained(model := built(lambda: nn.Sequential(nn.Flatten(), nn.Linear(8, 3)))), batches(REALS)
    exact = kfac.exact_curvature(model, data, "mse")
    exact.solve(vector, 0.1)
    assert len(exact.residuals) > 3
    exact.solve(vector, 0.1, kfac.fit_curvature(model, data, "mse", "ggn_exact"))
    assert exact.residuals == [pytest.approx(0, abs=1e-10)]


def test_a_solve_that_fails_raises_with_its_residual():
    vector = trained(model := built(convnet))
    matrix, b = dense(model, lambda z: F.mse_loss(z, REALS), "ggn"), flat(vector)
    residual = (b - matrix @ b * (b @ b) / (b @ matrix @ b)).norm() / b.norm()
    with pytest.raises(torch.linalg.LinAlgError, match=f"after 1 iterations its relative residual is {residual:.3g},"):
        kfac.exact_curvature(model, batches(REALS), "mse").solve(vector, max_iterations=1)
    with pytest.raises(torch.linalg.LinAlgError, match=r"not positive definite.*residual of .*Raise damping"):
        kfac.exact_curvature(model, batches(REALS), "mse", "hessian").solve(vector)


def test_a_tolerance_below_the_rounding_is_not_claimed_as_met():
    vector = trained(model := built(convnet).float())
    exact = kfac.exact_curvature(model, [(X.float(), REALS.float())], "mse")
    with pytest.raises(torch.linalg.LinAlgError, match="did not converge"):
        exact.solve(vector, 1.0, tolerance=1e-11, max_iterations=30)


def test_it_works_under_inference_mode_and_beside_an_optimizer():
    def stepped(uses_curvature):
        optimizer = KFAC(model := built(convnet).eval(), loss="mse")
        F.mse_loss(model(X), REALS).backward()
        if uses_curvature:
            with torch.inference_mode():
                vector = {name: torch.randn(each.shape, generator=seeded()) for name, each in trained(model).items()}
                assert flat(kfac.exact_curvature(model, batches(REALS), "mse", "hessian").multiply(vector)).any()
        optimizer.step()
        return flat(trained(model))

    assert torch.equal(stepped(True), stepped(False))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "fisher"}, "kind must be one of"),
        ({"batches": []}, "batches is empty"),
        ({"batches": [(X * torch.nan, REALS)]}, "not finite"),
        ({"batches": [X]}, "must be a pair"),
        ({"loss": lambda z: kfac.register_squared_error_loss(z), "kind": "hessian"}, "Pass its criterion"),
    ],
)
def test_bad_input_is_named(options, message):
    model = built(convnet)
    with pytest.raises(ValueError, match=message):
        kfac.exact_curvature(model, **{"batches": batches(REALS), "loss": "mse"} | options).multiply(trained(model))
    assert model.training
