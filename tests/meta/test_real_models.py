"""Hugging Face's models as tasks, their attention, and frozen weights held once."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

import torchlopt
from tests.helpers import HELM2, assert_same, randn, random_theta, seeded
from tests.meta.problems import Operations, estimates, lopt_step, regression
from torchlopt import Helm, learned, meta, tasks
from torchlopt._tree import tree_index, tree_leaves
from torchlopt.meta.streams import run_together
from torchlopt.meta.unroll.attention import FusedAttention
from torchlopt.meta.unroll.slots import repeated
from torchlopt.meta.unroll.truncated_step import Unroll

pytestmark = pytest.mark.filterwarnings("error:Cannot replay", "error:vmap cannot")
SGD = learned.LearnableSGD(0.1)
IDS = torch.randint(1, 30, (1, 6), generator=seeded())
TEXT = {"input_ids": IDS, "attention_mask": (torch.arange(6) < 4).long()[None]}


def gpt2(dropout=0.0):
    transformers = pytest.importorskip("transformers")
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 30, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=6, **sizes, **rates))


def bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2, "vocab_size": 30}
    rates = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
    return transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes, **rates))


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *args, **kwargs):
        return self.model(*args, **kwargs)


def encoded():
    return pytest.importorskip("transformers").BatchEncoding(TEXT)


LABEL = torch.ones(1).long()
FORMS = {
    "own loss": (gpt2, None, lambda: TEXT | {"labels": IDS}),
    "own loss, a pair": (bert, None, lambda: (encoded(), LABEL)),
    "logits": (bert, F.cross_entropy, lambda: TEXT | {"labels": LABEL}),
    "whole output, wrapped": (
        lambda: Wrapper(bert()),
        lambda out, y: F.cross_entropy(out.logits, y),
        lambda: (TEXT, LABEL),
    ),
    "dataset of lists": (bert, None, lambda: [{name: row[0].tolist() for name, row in TEXT.items()} | {"labels": 1}]),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_hugging_face_model_trains_in_a_window_as_in_a_loop(form):
    make, loss_fn, data = FORMS[form]
    family = tasks.single_task_to_family(tasks.ModuleTask(model := make(), loss_fn, data(), 1))
    found, optimizer = (
        meta.evaluate(SGD, SGD.init(seeded()), family, seeded(), 3, 2),
        torch.optim.SGD(model.parameters(), 0.1),
    )
    for losses in found:
        optimizer.zero_grad()
        (loss := model(**TEXT, labels=IDS if make is gpt2 else LABEL).loss).backward()
        optimizer.step()
        torch.testing.assert_close(losses, loss.detach().expand(2))


def test_a_module_that_takes_one_dict_is_still_handed_it_whole():
    class Whole(nn.Linear):
        def forward(self, x):
            return super().forward(x["x"])

    task = tasks.ModuleTask(model := Whole(2, 1), F.mse_loss, ({"x": torch.ones(1, 2)}, torch.zeros(1, 1)), 1)
    loss = task.loss(task.init(seeded()), seeded(), task.datasets.train(seeded()))
    torch.testing.assert_close(loss, (model.weight.sum() + model.bias.sum()).square())


def test_missing_labels_and_ragged_columns_are_named():
    with pytest.raises(ValueError, match="has no loss. Put 'labels' in the data"):  # noqa: RUF043
        (task := tasks.ModuleTask(gpt2(), None, TEXT, 1)).check_fit(task.make_module(seeded()))
    with pytest.raises(ValueError, match=r"'input_ids' is not an array of numbers.*Pad it"):
        tasks.ModuleTask(gpt2(), None, {"input_ids": [[1], [1, 2]]})


@pytest.mark.parametrize("mask", [None, "causal", (5, 5), (3, 1, 5, 5), "own"])
def test_attention_under_vmap_is_one_fused_call_with_the_plain_gradient(mask, device):
    query, key = (randn(2, 4, 3, 2, 5, 8, seed=seed).float().to(device).requires_grad_() for seed in (0, 1))
    # All partners share the values.
    value, masks = randn(4, 3, 2, 5, 8).float().to(device), randn(4, *mask if isinstance(mask, tuple) else (5, 5)) > -1
    masks = masks.to(device) if mask == "own" else masks[:1].to(device).expand_as(masks)

    def attend(query, key, value, own):
        shared = None if mask in (None, "causal") else own if mask == "own" else masks[0]
        return F.scaled_dot_product_attention(query, key, value, shared, is_causal=mask == "causal", scale=0.5)

    with FusedAttention(), Operations() as operations:
        found = torch.func.vmap(torch.func.vmap(attend), (0, 0, None, None))(query, key, value, masks)
    assert sum("scaled_dot_product" in name for name in operations.names) == 1
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = torch.stack([torch.stack(list(map(attend, query[i], key[i], value, masks))) for i in (0, 1)])
    grads = (torch.autograd.grad(each.sin().sum(), (query, key)) for each in (found, expected))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


def test_attention_with_dropout_is_unbiased_and_keeps_its_mask():
    query, key, mask = randn(1, 4, 3, 2), randn(1, 2, 3, 2, seed=1), torch.ones(3, 3).tril().bool()
    attend = functools.partial(F.scaled_dot_product_attention, key=key, value=key, attn_mask=mask, enable_gqa=True)
    with FusedAttention(), torch.random.fork_rng():
        torch.manual_seed(0)
        draws = torch.func.vmap(attend, randomness="different")(query.expand(9000, 1, 4, 3, 2), dropout_p=0.2)
    assert draws.std(0).min() > 0
    torch.testing.assert_close(draws.mean(0), attend(query), rtol=0, atol=0.04)


@pytest.mark.parametrize(("kind", "fused_steps"), [(meta.TruncatedES, 3), (meta.TruncatedGrad, 1)])
def test_attention_is_fused_in_the_steps_whose_gradient_is_not_differentiated(kind, fused_steps):
    step = lopt_step(tasks.ModuleTask(gpt2(), None, {"input_ids": IDS, "labels": IDS}, 1), SGD, replay=False)
    with Operations() as operations:
        assert estimates(kind(step, 3), SGD.init(seeded()), 1)[0][0].grad["log_lr"] != 0
    assert sum("flash_attention" in name and "backward" in name for name in operations.names) == fused_steps


def test_partners_share_the_masks_of_attentions_dropout():
    step = lopt_step(tasks.ModuleTask(gpt2(0.3), None, TEXT | {"labels": IDS}, 1), SGD)
    out = estimates(meta.TruncatedES(step, 1), SGD.init(seeded()), 1)[0][0]
    assert (float(out.grad["log_lr"]), len(out.unroll_info.loss.unique())) == (0, 3)


class Adapted(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.frozen, self.adapter = frozen.requires_grad_(False), nn.Linear(3, 1)

    def forward(self, x):
        output = self.frozen(x)
        output += self.adapter(x)
        return output


class Unshared(tasks.ModuleTask):
    def init_with_state(self, key):
        return super().init_with_state(key)


BASE, DATA = nn.Linear(3, 1), (randn(9, 3).float(), randn(9, 1, seed=1).float())


@pytest.mark.parametrize("rescaled", [False, True])
@pytest.mark.parametrize(
    ("source", "is_shared"),
    [
        (Adapted(BASE), True),
        (lambda: Adapted(BASE), True),
        (lambda: Adapted(copy.deepcopy(BASE)), True),
        (lambda: Adapted(nn.Linear(3, 1)), False),
        (lambda: Adapted(BASE if torch.rand(()) < 0.7 else nn.Linear(3, 1)), False),
    ],
)
def test_frozen_weights_that_all_episodes_share_are_held_once_and_change_nothing(source, is_shared, rescaled):
    def run(kind):
        family = tasks.single_task_to_family(kind(source, F.mse_loss, DATA, 4))
        step = lopt_step(tasks.ReparamWeightsFamily(family, "tensor", (0.5, 2)) if rescaled else family, SGD, 3)
        return estimates(meta.TruncatedPES(step, 4, std=0.1), SGD.init(seeded()), 2)[-1][0]

    ours, theirs = run(tasks.ModuleTask), run(Unshared)
    torch.testing.assert_close(ours[:2], theirs[:2], rtol=1e-4, atol=1e-5)
    assert len(tree_leaves(theirs.unroll_state)) - len(tree_leaves(ours.unroll_state)) == 2 * is_shared
    assert "frozen.weight" in tasks.ModuleTask(source, F.mse_loss, DATA).init_with_state(seeded())[1]


def test_large_frozen_weights_are_not_copied_and_a_change_to_them_is_refused():
    model = nn.Sequential(nn.Linear(3, 2**21, False).requires_grad_(False), nn.AdaptiveAvgPool1d(1), nn.Linear(1, 1))
    step = lopt_step(task := regression(lambda: model), SGD)
    assert task._shared.on(torch.device("cpu"))["0.weight"].data_ptr() == model[0].weight.data_ptr()
    model[0].weight.zero_()
    with pytest.raises(ValueError, match="frozen weights have been changed in place"):
        step.init_step_state(SGD.init(seeded()), None, seeded())


def test_a_frozen_weight_that_stops_being_the_same_is_refused():
    bases = [BASE]
    step = lopt_step(regression(lambda: Adapted(bases[-1])), SGD)
    bases.append(nn.Linear(3, 1))
    with pytest.raises(ValueError, match=r"'frozen\.weight' was the same in the first models.*as a buffer"):
        step.init_step_state(SGD.init(seeded()), None, seeded())


def test_states_that_hold_each_particles_frozen_weights_go_on(tmp_path):
    def learner_of(kind):
        step = lopt_step(kind(Adapted(BASE), F.mse_loss, DATA, 4), SGD, 3)
        return meta.SingleMachineGradientLearner(SGD, [meta.TruncatedPES(step, 2, std=0.1)], torchlopt.sgd(0.1))

    old, new = learner_of(Unshared), learner_of(tasks.ModuleTask)
    state = old.update(old.init(seeded()), seeded())[0]
    meta.save_checkpoint(tmp_path / "2", meta.OptCheckpoint(state))
    stamp = {"format": "torchlopt-checkpoint", "format_version": "1", "config": "{}", "progress": "{}"}
    save_file(load_file(tmp_path / "2"), tmp_path / "1", stamp)
    loaded = meta.load_checkpoint(tmp_path / "1", new.init(seeded())).state
    assert_same(tree_index(loaded[1][0].partners["params"], 0), tree_index(state[1][0].partners["params"], 0))
    for start in (loaded, state):
        torch.testing.assert_close(new.update(start, seeded())[0][0], old.update(state, seeded())[0][0])


@pytest.mark.parametrize("on_a_kernel", [True, False])
def test_an_episode_that_is_told_its_epochs_is_a_run_of_helm_with_them(on_a_kernel):
    batch, theta = (randn(8, 20).float(), randn(8, 3).float()), random_theta(HELM2)
    model = nn.Sequential(nn.Linear(20, 40), nn.Tanh(), nn.Linear(40, 3))
    # Every batch is the one row that holds these.
    task = tasks.ModuleTask(model, nn.functional.mse_loss, tuple(each[None] for each in batch), 1)
    step = lopt_step(task, HELM2, 12, 1, epochs_per_step=0.25)
    state, thetas = step.init_step_state(theta, None, seeded()), repeated(repeated(theta, 1), 1)
    if on_a_kernel:
        unroll = Unroll(thetas, 0, 11, None, lambda *_: None, None)
        state = tree_index(run_together([step._unroll(unroll, repeated(state, 1))], [step], batch[0].device)[0], 0)
    for _ in range(0 if on_a_kernel else 11):
        state, _ = step.unroll_step(theta, state, seeded(), None, None)

    def distance_from_helms(epochs):
        optimizer = Helm(own := copy.deepcopy(model), 12, epochs=epochs, weights=(HELM2, theta))
        for _ in range(11):
            optimizer.zero_grad()
            nn.functional.mse_loss(own(batch[0]), batch[1]).backward()
            optimizer.step()
        return (own[0].weight - state["params"]["0.weight"][0]).norm()

    assert distance_from_helms(3) < distance_from_helms(None) / 20


@pytest.mark.parametrize(("known_at", "given", "told_at"), [(0.0, 12, None), (0.75, None, 9), (1.0, None, None)])
def test_an_episode_of_helm2_is_a_run_of_helm_on_the_module(known_at, given, told_at):
    def network():
        return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 9))

    x, theta = torch.randint(6, (11, 1, 8), generator=seeded()), random_theta(HELM2)
    task = tasks.ModuleTask(network, nn.functional.cross_entropy, (x.flatten(), x.flatten() + 1), 8)
    step = lopt_step(task, HELM2, 12, 1, length_known_at=known_at)
    state, model = step.init_step_state(theta, None, seeded()), network()
    model.load_state_dict({name: param[0] for name, param in state["params"].items()})
    optimizer = Helm(model, given, weights=(HELM2, theta))
    for count, batch in enumerate(x):
        state, _ = step.unroll_step(theta, state, seeded(), (batch, batch + 1), None)
        if count == told_at:
            optimizer.finish_in(12 - count)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[0]), batch[0] + 1).backward()
        optimizer.step()
    found = {name: param[0] for name, param in state["params"].items()}
    torch.testing.assert_close(found, dict(model.named_parameters()), rtol=0, atol=1e-3)
