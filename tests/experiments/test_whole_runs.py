"""The whole runs' own mathematics and data, against outside truths."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.helpers import ROOT, randn, seeded
from torchlopt import tasks
from torchlopt._random import drawing_from
from torchlopt.experiments import real
from torchlopt.experiments.real import control, physics
from torchlopt.experiments.real.graph import Graph
from torchlopt.experiments.real.scored import sliced_wasserstein
from torchlopt.experiments.results import Result
from torchlopt.tasks.text import text_data

DATA = ROOT.parent / "shared/data"
PICTURES = tasks.ImageData("noise", 2, *[(randn(6, 1, 4, 4).float().sigmoid(), torch.arange(6) % 2)] * 3)


def shared(name):
    if not (DATA / name).is_file():
        pytest.skip(f"{name} is not at hand")
    return DATA / name


def test_the_closed_form_solves_burgers_equation_and_so_has_no_residual():
    model = real.burgers(viscosity=0.05).make_module(seeded())
    del model.u
    model.u = lambda points: physics.burgers_solution(points, 0.05)[:, None]
    points = torch.rand(50, 2, dtype=torch.float64, generator=seeded()) * torch.tensor([2, 1]) - torch.tensor([1, 0])
    assert model(points).abs().max() < 1e-6
    model.viscosity = 0.1
    assert model(points).abs().max() > 0.1


def test_the_pendulum_is_gymnasiums():
    theirs = pytest.importorskip("gymnasium").make("Pendulum-v1").unwrapped
    theirs.reset(seed=0)
    angle, speed = torch.tensor(theirs.state)
    for torque in 3 * randn(100).repeat_interleave(5)[:200]:
        reward = theirs.step(torque[None].numpy())[1]
        angle, speed, cost = control.swing(angle, speed, torque)
        assert [float(angle), float(speed), -float(cost)] == pytest.approx([*theirs.state, reward])


def test_each_player_of_the_gan_gets_the_gradient_of_its_own_loss():
    task, images = real.image_gan(PICTURES, [5], latent=3), randn(6, 16).float()
    model = task.make_module(seeded())
    with drawing_from(seeded()):
        task._loss_of(model, {"images": images}).backward()
    with drawing_from(seeded()):
        on_real, on_fake = model.discriminator(images), model.discriminator(model.sample(6))
    entropy, ones = F.binary_cross_entropy_with_logits, torch.ones(6, 1)
    losses = {
        model.discriminator: entropy(on_real, ones) + entropy(on_fake, 0 * ones),
        model.generator: entropy(on_fake, ones),
    }
    for player, loss in losses.items():
        wanted = torch.autograd.grad(loss, params := list(player.parameters()), retain_graph=True)
        torch.testing.assert_close([param.grad for param in params], list(wanted))


def test_the_true_velocity_towards_one_picture_has_no_loss_and_samples_it():
    model, picture = real.diffusion_model(PICTURES, width=4).make_module(seeded()), randn(1, 16).tanh()
    model.velocity = lambda noisy, angle: (angle.cos() * noisy - picture) / angle.sin()
    with drawing_from(seeded()):
        assert model(picture.expand(9, -1)) < 1e-20
    torch.testing.assert_close(model.sample(randn(9, 16)), picture.expand(9, -1))


def test_the_sliced_distance_of_a_shift_is_its_root_mean_square():
    rows, shift = randn(100, 16).float(), torch.full((16,), 0.5)
    with drawing_from(seeded()):
        assert sliced_wasserstein(rows.flip(0) + shift, rows) == pytest.approx(0.5, rel=0.1)


def test_augmentation_gives_each_flip_and_shift_and_only_in_training():
    augment, picture = real.augmented_convnet(PICTURES, [2]).make_module(seeded())[0], PICTURES.train[0][:1]
    shifts = [F.pad(picture, (x, -x, y, -y)) for x in (-1, 0, 1) for y in (-1, 0, 1)]
    with drawing_from(seeded()):
        found = augment(picture.expand(400, -1, -1, -1))
    assert torch.equal(found.unique(dim=0), torch.cat([*shifts, *(each.flip(3) for each in shifts)]).unique(dim=0))
    assert torch.equal(augment.eval()(picture), picture)


def small_graph():
    key = seeded()
    arrays = [torch.randint(top, shape, generator=key) for top, shape in ((2, (650, 6)), (3, (650,)), (650, (900, 2)))]
    return Graph(*arrays, torch.arange(640, 650))


def test_the_graph_network_is_the_papers_formula():
    model = real.graph_network(graph := small_graph(), width=4).make_module(seeded()).eval()
    links = torch.eye(650).index_put_(tuple(graph.edges.T), torch.ones(()))
    links = torch.maximum(links, links.T)
    spread = links / (links.sum(0) * links.sum(1, keepdim=True)).sqrt()
    words = graph.words / graph.words.sum(1, keepdim=True).clamp_min(1)
    wanted = spread @ (spread @ words @ model.first.weight.T).relu() @ model.second.weight.T
    torch.testing.assert_close(model(graph.test), wanted[graph.test])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edges": np.zeros((2, 9), int)}, r"edges as \(links, 2\)"),
        ({"edges": np.array([[0, 650]])}, "'edges' must hold integers from 0 to 649"),
        ({"test": np.arange(650) > 639}, "'test' must hold integers from 640 to 649"),
        ({"labels": np.zeros(650)}, "'labels' must hold integers"),
        ({"test": None}, "no array 'test'"),
    ],
)
def test_a_fault_in_the_graphs_file_is_named(tmp_path, change, message):
    arrays = {name: values for name, values in (small_graph()._asdict() | change).items() if values is not None}
    np.savez(tmp_path / "graph.npz", **arrays)
    with pytest.raises(ValueError, match=rf"graph\.npz.*{message}"):
        real.cora(tmp_path / "graph.npz")


@pytest.mark.slow
def test_the_recipe_for_cora_gives_its_published_accuracy(command):
    line, accuracies = f"train task=cora task.data.path={shared('cora.npz')} optimizer=cora_recipe", []
    for seed in range(4):
        command(f"{line} seed={seed} out={seed}")
        accuracies.append(Result.load(Path(f"{seed}/result.json")).validation["test_accuracy"][-1][2])
    assert np.mean(accuracies) == pytest.approx(0.815, abs=0.01)


def test_nanogpts_model_is_gpt2_without_biases():
    transformers = pytest.importorskip("transformers")
    ours = real.character_gpt(text_data("t", "abcde" * 20), context=4, width=8, layers=2, heads=2).make_module(seeded())
    sizes = {"n_positions": 4, "n_embd": 8, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    theirs = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=5, **sizes, activation_function="gelu")
    ).eval()
    own = {name: param.data.mul_(5) for name, param in ours.named_parameters()}
    parts = ("attention_norm", "query_key_value", "attention_out", "mlp_norm", "mlp_in", "mlp_out")
    blocks = [own[f"blocks.{layer}.{part}.weight"].t() for layer in range(2) for part in parts]
    weights = [param for name, param in theirs.named_parameters() if name.endswith("weight")]
    for weight, values in zip(
        weights, [own["tokens.weight"], own["positions.weight"], *blocks, own["norm.weight"]], strict=True
    ):
        weight.data.copy_(values)
    tokens = torch.tensor([[0, 3, 1, 4]])
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits)


@pytest.mark.slow
def test_the_tables_have_their_published_sizes():
    pytest.importorskip("pandas")
    ratings, table = real.lecture_ratings(), real.health_insurance()
    pairs, scores = map(torch.cat, zip(ratings.train, ratings.valid, strict=True))
    assert (len(pairs), (pairs.amax(0) + 1).tolist()) == (73_421, [2972, 1128])
    assert scores.unique().tolist() == [1, 2, 3, 4, 5]
    assert len(table.train[0]) + len(table.valid[0]) == 22_272


@pytest.mark.slow
def test_a_model_that_is_cut_down_keeps_its_pretrained_weights():
    corpus, name = real.corpora.Corpus("few", ["the cat sat on the mat"] * 20), "EleutherAI/pythia-14m"
    try:
        whole, trimmed = (real.decoder(corpus, name, 7, trim_vocabulary=trim) for trim in (False, True))
        resnets = [real.image_model(PICTURES, "microsoft/resnet-18", stages=stages) for stages in (None, 2)]
    except OSError as error:
        pytest.skip(str(error))
    rows = [task.datasets.train.tensors["input_ids"] for task in (whole, trimmed)]
    logits = [
        task.make_module(seeded()).eval()(own[:1]).logits for task, own in zip((whole, trimmed), rows, strict=True)
    ]
    torch.testing.assert_close(logits[1], logits[0][..., rows[0].unique()])
    full, cut = (task.make_module(seeded()).model.resnet.state_dict() for task in resnets)
    assert len(cut) < len(full)
    torch.testing.assert_close(cut, {key: full[key] for key in cut})


@pytest.mark.slow
def test_the_policy_learns_to_swing_the_pendulum_up(command):
    command("train task=pendulum_policy optimizer=adamw valid_points=1 out=run")
    # Hanging still gives about -1,900, and the best policies about -150.
    assert -250 < Result.load(Path("run/result.json")).validation["return"][-1][2] < -100


def test_a_metric_that_the_task_lacks_is_named(command):
    with pytest.raises(SystemExit, match=r"burgers_pinn has no metric accuracy\. Use valid_loss, solution_error"):
        command("train task=burgers_pinn rank_by=accuracy out=run")
    with pytest.raises(SystemExit, match="has no metric return"):
        command("train rank_by=return out=run")


@pytest.mark.slow
def test_one_command_races_three_optimizers_on_ones_own_text(command):
    with pytest.raises(SystemExit, match=r"needs the file data/tinyshakespeare\.txt.*task\.data\.path=FILE"):
        command("sweep nanogpt --out out")
    Path("notes.txt").write_text("".join(f"line {number % 7} of my notes\n" for number in range(300)))
    command("sweep nanogpt task.data.path=notes.txt task.width=16 steps=40 hydra.launcher.n_jobs=1 --png --out out")
    runs = [Result.load(path) for path in Path("out").rglob("result.json")]
    assert sorted(run.optimizer for run in runs) == ["adamw", "helm", "muon"]
    assert max(run.valid_loss for run in runs) < math.log(18)
    assert Path("out/validation_steps.png").exists()
