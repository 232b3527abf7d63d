"""Each block and layer against dense matrices."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import randn, seeded
from tests.kfac.forms import FORMS, PLAIN, Apply, built, close, dense_curvature, mean_loss
from torchlopt import kfac

EXACT = {"estimation_mode": "ggn_exact"}
pytestmark = pytest.mark.parametrize("form", FORMS)


def targets_for(loss, z):
    if loss == "cross_entropy":
        return torch.randint(z.shape[-1], z.shape[:-1], generator=seeded(1))
    return torch.rand(z.shape, generator=seeded(1), dtype=torch.float64)


def stepped(form, model, x, loss="mse", **settings):
    y = targets_for(loss, model(x))
    run = form(model, loss, PLAIN, **{**EXACT, **settings})
    run.step(x, y)
    return run, lambda z: mean_loss(loss, z, y)


def joined_order(layer):
    """Positions in [weight, bias] flattened, in the order of the matrix [W | b]."""
    weight = torch.arange(layer.weight.numel()).view(len(layer.weight), -1)
    return torch.cat([weight, weight.numel() + torch.arange(len(weight))[:, None]], 1).flatten()


def dense_block(model, x, loss_of, name):
    order = joined_order(model.get_submodule(name))
    return dense_curvature(model, x, loss_of, [f"{name}.weight", f"{name}.bias"])[order][:, order]


def dense_step(model, x, loss_of, name, block):
    """The first step of the layer `name`, as [W | b], under the curvature `block`."""
    layer = model.get_submodule(name)
    gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss_of(model(x)), [layer.weight, layer.bias])])
    damped = block + PLAIN["damping"] * torch.eye(len(block), dtype=torch.float64)
    return -PLAIN["learning_rate"] * torch.linalg.solve(damped, gradient[joined_order(layer)])


def step_taken(run, model, name):
    before = dict(model.named_parameters())
    change = torch.cat([(run.params[key] - before[key]).flatten() for key in (f"{name}.weight", f"{name}.bias")])
    return change[joined_order(model.get_submodule(name))]


def kronecker(entries):
    return torch.kron(entries["G"][0], entries["A"][0])


def mlp(activation=nn.Tanh):
    return built(lambda: nn.Sequential(nn.Linear(4, 5), activation(), nn.Linear(5, 3)))


@pytest.mark.parametrize("loss", ["cross_entropy", "binary_cross_entropy", "mse"])
@pytest.mark.parametrize("mode", ["fisher_exact", "ggn_exact"])
def test_a_dense_block_is_exact_for_one_example(form, loss, mode):
    model, x = mlp(), randn(1, 4)
    run, loss_of = stepped(form, model, x, loss, estimation_mode=mode)
    for name in "02":
        close(kronecker(run.entries(f"{name}.weight")), dense_block(model, x, loss_of, name))


@pytest.mark.parametrize("shape", [(7, 4), (7, 2, 4), (7, 2, 6, 4)])
@pytest.mark.parametrize("block", [kfac.Kronecker, kfac.EKFAC])
def test_a_linear_network_with_squared_error_takes_the_exact_step_of_each_block(form, shape, block):
    model, x = mlp(nn.Identity), randn(*shape)
    run, loss_of = stepped(form, model, x, use_exact_inverses=True, layer_tag_to_block_cls={"dense": block})
    for name in "02":
        exact = dense_block(model, x, loss_of, name)
        close(kronecker(run.entries(f"{name}.weight")), exact)
        close(step_taken(run, model, name), dense_step(model, x, loss_of, name, exact))


def convnet():
    return built(lambda: nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(18, 4)))


@pytest.mark.parametrize(("make", "shape"), [(mlp, (6, 4)), (mlp, (6, 2, 4)), (convnet, (5, 2, 3, 4))])
@pytest.mark.parametrize("block", [kfac.Diagonal, kfac.Full, kfac.EKFAC])
def test_unfactored_blocks_and_ekfac_are_the_dense_block_in_their_basis(form, make, shape, block):
    model, x = make(), randn(*shape)
    run, loss_of = stepped(form, model, x, "cross_entropy", layer_tag_to_block_cls={"dense": block, "conv": block})
    expected = dense_block(model, x, loss_of, "0")
    if block is kfac.Diagonal:
        expected = expected.diag().diag()
    if block is kfac.EKFAC:
        entries = run.entries("0.weight")
        basis = torch.kron(entries["G_vectors"][0], entries["A_vectors"][0])
        expected = basis @ (basis.T @ expected @ basis).diag().diag() @ basis.T
    close(step_taken(run, model, "0"), dense_step(model, x, loss_of, "0", expected))


def test_reduce_is_exact_for_a_linear_network_that_pools(form):
    model = built(lambda: nn.Sequential(nn.Linear(4, 5), Apply(lambda _, x: x.mean(1)), nn.Linear(5, 3)))
    x = randn(6, 7, 4)
    run, loss_of = stepped(form, model, x, layer_tag_to_block_cls={"dense": kfac.KroneckerReduce})
    close(kronecker(run.entries("0.weight")), dense_block(model, x, loss_of, "0"))


CONVOLUTIONS = [
    (nn.Conv1d, (2, 3, 3), {"stride": 2, "padding": 1}, (7,)),
    (nn.Conv1d, (16, 2, 2), {"padding": "same", "dilation": 3}, (6,)),
    (nn.Conv2d, (2, 3, (3, 2)), {"padding": (2, 1), "padding_mode": "reflect", "dilation": (1, 2)}, (3, 4)),
    (nn.Conv2d, (6, 2, 3), {"padding": 1, "padding_mode": "circular"}, (3, 4)),
    (nn.Conv2d, (4, 6, 2), {"groups": 2, "stride": (1, 2), "padding": "valid"}, (3, 5)),
    (nn.Conv2d, (3, 3, 2), {"groups": 3, "padding": 1, "padding_mode": "replicate"}, (2, 3)),
    (nn.Conv3d, (4, 2, 2), {"padding": (1, 0, 0), "stride": (1, 1, 2)}, (2, 3, 4)),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("kind", "sizes", "options", "space"), CONVOLUTIONS)
def test_a_lone_convolution_with_squared_error_is_exact(form, kind, sizes, options, space):
    model, x = built(lambda: nn.Sequential(kind(*sizes, **options))), randn(5, sizes[0], *space)
    run, loss_of = stepped(form, model, x, use_exact_inverses=True)
    entries, exact = run.entries("0.weight"), dense_block(model, x, loss_of, "0")
    close(torch.block_diag(*map(torch.kron, entries["G"], entries["A"])), exact)
    close(step_taken(run, model, "0"), dense_step(model, x, loss_of, "0", exact))


@pytest.mark.parametrize("padding_idx", [None, 2])
def test_an_embedding_is_a_dense_layer_on_one_hot_rows(form, padding_idx):
    model = built(lambda: nn.Sequential(nn.Embedding(6, 4, padding_idx), nn.Linear(4, 3)))
    tokens = torch.tensor([[0, 2], [2, 5], [0, 0], [1, 2], [3, 1]])
    run, loss_of = stepped(form, model, tokens)
    entries = run.entries("0.weight")
    # Padding counts among the rows of A and adds nothing to G, so both lose its share.
    share = (tokens != padding_idx).double().mean() if padding_idx else 1
    exact = dense_curvature(model, tokens, loss_of, ["0.weight"])
    close(torch.kron(entries["A"][0].diag(), entries["G"][0]), share * exact)


NORMS = [
    (lambda: nn.LayerNorm(4), (5, 3, 4)),
    (lambda: nn.LayerNorm((3, 4)), (5, 3, 4)),
    (lambda: nn.LayerNorm(4, bias=False), (5, 4)),
    (lambda: nn.RMSNorm(4), (5, 3, 4)),
    (lambda: nn.GroupNorm(3, 6), (5, 6, 4)),
    (lambda: nn.BatchNorm2d(3), (5, 3, 2, 4)),
    (lambda: nn.BatchNorm1d(3).eval(), (5, 3, 4)),
]


@pytest.mark.parametrize(("make", "shape"), NORMS)
@pytest.mark.parametrize("block", [kfac.Diagonal, kfac.Full])
def test_scale_and_shift_is_the_dense_block_or_its_diagonal(form, make, shape, block):
    model, x = built(lambda: nn.Sequential(make(), nn.ReLU(inplace=True), nn.Linear(4, 2))), randn(*shape) + 0.5
    run, loss_of = stepped(form, model, x, "cross_entropy", layer_tag_to_block_cls={"scale_and_shift": block})
    names = [f"0.{name}" for name, _ in model[0].named_parameters()]
    exact = dense_curvature(model, x, loss_of, names)
    order = torch.arange(len(exact)).view(len(names), -1).T.flatten()
    entries, exact = run.entries("0.weight"), exact[order][:, order]
    close(*((entries["M"][0], exact) if block is kfac.Full else (entries["D"].flatten(), exact.diag())))


def test_a_generic_block_is_the_diagonal_for_one_example(form):
    model, x = mlp(), randn(1, 4)
    run, loss_of = stepped(form, model, x, "cross_entropy", register_only_generic=True)
    for name in run.params:
        close(run.entries(name)["D"].flatten(), dense_curvature(model, x, loss_of, [name]).diag())


def test_a_layer_called_twice_takes_the_rows_of_both_calls(form):
    def twice(self, x):
        return torch.stack([self.layer(x[:, 0]), self.layer(x[:, 1])], 1)

    model, x = built(lambda: Apply(twice, layer=nn.Linear(4, 3))), randn(5, 2, 4)
    run, loss_of = stepped(form, model, x)
    close(kronecker(run.entries("layer.weight")), dense_block(model, x, loss_of, "layer"))


def test_an_in_place_activation_after_a_view_changes_nothing(form):
    runs = [stepped(form, mlp(lambda flag=flag: nn.ReLU(flag)), randn(3, 2, 4))[0] for flag in (False, True)]
    close(runs[0].params, runs[1].params)


def tied_model():
    model = nn.Sequential(nn.Embedding(6, 4), nn.Tanh(), nn.Linear(4, 6))
    model[2].weight = model[0].weight
    return model


def test_tied_weights_keep_both_partial_traces_of_their_uses(form):
    tied, tokens = built(tied_model), torch.tensor([[0, 2], [2, 5], [3, 0]])
    apart = built(lambda: nn.Sequential(nn.Embedding(6, 4), nn.Tanh(), nn.Linear(4, 6)))
    apart.load_state_dict(tied.state_dict())
    apart[2].bias.requires_grad_(False)
    (run, loss_of), (reference, _) = (stepped(form, model, tokens, "cross_entropy") for model in (tied, apart))
    table, head, merged = reference.entries("0.weight"), reference.entries("2.weight"), run.entries("0.weight")
    both = (torch.kron(table["A"][0].diag(), table["G"][0]) + kronecker(head)).view(6, 4, 6, 4)
    for trace in ("iaja->ij", "iaib->ab"):
        close(torch.einsum(trace, kronecker(merged).view(6, 4, 6, 4)), torch.einsum(trace, both))
    close(run.entries("2.bias")["D"].flatten(), dense_curvature(tied, tokens, loss_of, ["2.bias"]).diag())


@pytest.mark.parametrize("exact_inverses", [False, True])
def test_a_side_past_the_limit_keeps_its_diagonal(form, exact_inverses):
    model, x = mlp(), randn(6, 4)
    whole, loss_of = stepped(form, model, x)
    run, _ = stepped(form, model, x, max_factor_size=4, use_exact_inverses=exact_inverses)
    g, a = whole.entries("0.weight")["G"][0].diag().diag(), whole.entries("0.weight")["A"][0]
    close(run.entries("0.weight")["G"][0].diag(), g)
    close(run.entries("2.weight")["A"][0], whole.entries("2.weight")["A"][0].diag())
    block = torch.kron(g, a)
    if not exact_inverses:
        pi, root, eye = (a.trace() / g.trace()).sqrt(), PLAIN["damping"] ** 0.5, torch.eye(5).double()
        block = torch.kron(g + root / pi * eye, a + root * pi * eye) - PLAIN["damping"] * torch.eye(25).double()
    close(step_taken(run, model, "0"), dense_step(model, x, loss_of, "0", block))


def attention_by_hand(self, x):
    def heads(projected):
        return projected.unflatten(-1, (2, 2)).transpose(1, 2)

    query, key, value = self.inputs(x)
    mixed = F.scaled_dot_product_attention(heads(self.q(query)), heads(self.k(key)), heads(self.v(value)))
    return self.out(mixed.transpose(1, 2).flatten(2))


ATTENTION_INPUTS = {
    "self": lambda x: (x, x, x),
    "cross": lambda x: (x[:, :2], *[x.sin()] * 2),
    "apart": lambda x: (x, x.sin(), x.cos()),
    "narrow keys": lambda x: (x, x[..., :3], x[..., 1:]),
}


@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="this torch cannot open attention")
@pytest.mark.parametrize("case", ATTENTION_INPUTS)
@pytest.mark.parametrize("block", [kfac.Kronecker, kfac.Diagonal])
def test_attention_equals_its_four_dense_layers(form, case, block):
    inputs, width = ATTENTION_INPUTS[case], 3 if case == "narrow keys" else 4
    attention = built(lambda: nn.MultiheadAttention(4, 2, kdim=width, vdim=width, batch_first=True))
    parts = {name: nn.Linear(size, 4).double() for name, size in zip("qkv", (4, width, width), strict=True)}
    weights = (
        attention.in_proj_weight.chunk(3) if width == 4 else [getattr(attention, f"{n}_proj_weight") for n in "qkv"]
    )
    for layer, weight, bias in zip(parts.values(), weights, attention.in_proj_bias.chunk(3), strict=True):
        layer.load_state_dict({"weight": weight, "bias": bias})
    fused = Apply(lambda self, x: self.attention(*inputs(x))[0], attention=attention)
    by_hand = Apply(attention_by_hand, inputs=inputs, out=attention.out_proj, **parts)
    ours, theirs = (
        stepped(form, model, randn(5, 3, 4), layer_tag_to_block_cls={"dense": block})[0].params
        for model in (fused, by_hand)
    )
    close(ours["attention.in_proj_bias"], torch.cat([theirs[f"{name}.bias"] for name in "qkv"]))
    close(ours["attention.out_proj.weight"], theirs["out.weight"])
    found = (
        ours["attention.in_proj_weight"].chunk(3) if width == 4 else [ours[f"attention.{n}_proj_weight"] for n in "qkv"]
    )
    close(list(found), [theirs[f"{name}.weight"] for name in "qkv"])


class Transposed(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.kernel, self.offset = nn.Parameter(linear.weight.T.clone()), nn.Parameter(linear.bias.clone())

    def forward(self, x):
        return torch.einsum("...i,io->...o", x, self.kernel) + self.offset


class OwnNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(5).double())

    def normalise(self, x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()

    def forward(self, x):
        return self.weight * self.normalise(x)


def test_registered_layer_types_equal_the_built_in_ones(form, monkeypatch):
    types = {}
    for module in (kfac.capture.modules, kfac.capture.recording):
        monkeypatch.setattr(module, "LAYER_TYPES", types)
    kfac.register_layer_type(Transposed, "dense", weight="kernel", bias="offset", transposed=True)
    kfac.register_layer_type(OwnNorm, "scale_and_shift", inputs=OwnNorm.normalise)
    model = mlp(lambda: nn.RMSNorm(5, 1e-6))
    own = nn.Sequential(Transposed(model[0]), OwnNorm(), model[2])
    ours, theirs = (stepped(form, each, randn(6, 2, 4))[0].params for each in (own, model))
    close(
        [ours["0.kernel"].T, ours["0.offset"], ours["1.weight"]],
        [theirs[k] for k in ("0.weight", "0.bias", "1.weight")],
    )


def test_hugging_faces_conv1d_is_a_transposed_dense_layer(form):
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D(5, 4).double()
    model = mlp()
    conv1d.load_state_dict({"weight": model[0].weight.T, "bias": model[0].bias})
    ours, theirs = (
        stepped(form, each, randn(6, 2, 4))[0].params for each in (nn.Sequential(conv1d, *model[1:]), model)
    )
    close([ours["0.weight"].T, ours["0.bias"]], [theirs["0.weight"], theirs["0.bias"]])


@pytest.mark.parametrize("mode", ["fisher_gradients", "fisher_curvature_prop", "ggn_curvature_prop"])
@pytest.mark.parametrize("loss", ["cross_entropy", "binary_cross_entropy", "mse"])
def test_the_randomised_modes_converge_to_the_exact_one(form, mode, loss):
    model, errors = mlp(), []
    exact = stepped(form, model, randn(5, 4), loss)[0].entries("0.weight")["G"]
    for copies in (10, 40_000):
        found = stepped(form, model, randn(5, 4).repeat(copies, 1), loss, estimation_mode=mode)[0]
        errors.append((found.entries("0.weight")["G"] - exact).norm() / exact.norm())
    assert errors[1] < min(0.01, errors[0] / 10)


def test_the_empirical_mode_is_the_mean_outer_product_of_the_examples_gradients(form):
    model, x = mlp(), randn(6, 4)
    run, _ = stepped(
        form, model, x, "cross_entropy", estimation_mode="fisher_empirical", layer_tag_to_block_cls={"dense": kfac.Full}
    )
    losses = F.cross_entropy(model(x), targets_for("cross_entropy", model(x)), reduction="none")
    rows = [torch.autograd.grad(loss, list(model[0].parameters()), retain_graph=True) for loss in losses]
    rows = torch.stack([torch.cat([weight, bias[:, None]], 1).flatten() for weight, bias in rows])
    close(run.entries("0.weight")["M"][0], rows.T @ rows / 6)
