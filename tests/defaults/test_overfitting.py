"""Told how often a run passes over its data, Helm overfits less, and still fits what is there to be fitted."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlopt
from tests.defaults.problems import Formula, built, fit, mlp, noise, train
from tests.helpers import HAND_MADE, assert_same, looking_trained, seeded


@pytest.mark.parametrize("name", ["Helm", "KFAC"])
def test_noisy_labels_are_not_learned_by_heart(name):
    x = noise(3000, 64)
    y = (x[:, :3] + 0.5 * noise(3000, 3, seed=1)).argmax(1)

    def held_out_loss(kind):
        fit(kind, model := built(lambda: mlp(64, 3, 256)), x[:1000], y[:1000], 400, F.cross_entropy)
        return F.cross_entropy(model(x[1000:]), y[1000:])

    assert held_out_loss(f"{name} with epochs") < 0.6 * held_out_loss(name)


def test_a_recommender_ends_near_the_noise_of_its_ratings():
    def ratings(own, pairs):
        return (own.users(pairs[:, 0]) * own.items(pairs[:, 1])).sum(1)

    def error(kind):
        tables = [nn.Embedding.from_pretrained(noise(300, 32, seed=seed) / 10, freeze=False) for seed in (3, 4)]
        fit(kind, model := Formula(ratings, users=tables[0], items=tables[1]), pairs[:6000], y[:6000], 1500)
        return F.mse_loss(model(pairs[6000:]), y[6000:])

    pairs = torch.randint(300, (8000, 2), generator=seeded())
    y = (1 + noise(300)[pairs[:, 0]] / 2) * (1 + noise(300, seed=1)[pairs[:, 1]] / 2) + noise(8000, seed=2)
    # The noise alone leaves 1.
    assert error("Helm with epochs") < 1.5 < error("Helm")


def on_one_batch(model, x, y, steps, epochs, criterion):
    optimizer = torchlopt.Helm(model, steps, epochs=epochs)
    for _ in range(steps):
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()
    return model.eval()


def test_a_classifier_on_one_batch_does_not_grow_ever_surer():
    x = noise(2100, 256)
    y = (x[:, :3] + 0.5 * noise(2100, 3, seed=1)).argmax(1)
    x[:, :3] *= 4

    def held_out_loss(epochs):
        model = nn.Sequential(nn.Dropout(0.5), nn.Linear(256, 32), nn.ReLU(), nn.Dropout(0.5), nn.Linear(32, 3))
        return F.cross_entropy(on_one_batch(model, x[:100], y[:100], 200, epochs, F.cross_entropy)(x[100:]), y[100:])

    assert built(lambda: held_out_loss(200)) < 0.9 * built(lambda: held_out_loss(None))


@pytest.mark.parametrize("scale", [1, 100])
def test_least_squares_on_one_batch_reaches_its_solution(scale):
    x = noise(256, 64)
    y = scale * (x @ noise(64, 32, seed=1) / 8 + 0.1 * noise(256, 32, seed=2))
    model = on_one_batch(built(lambda: nn.Linear(64, 32, bias=False)), x, y, 500, 500, F.mse_loss)
    solution = torch.linalg.lstsq(x, y).solution.mT
    assert (model.weight - solution).norm() < 0.01 * solution.norm()


def test_a_head_on_one_batch_decays_more_than_a_hidden_layer_only_once_its_gradient_has_fallen():
    def over_hidden(share_left):
        def gradient(step):
            return share_left ** (step / 30) * random_gradient(step)

        head, hidden = (steps_of(noise(128, 128) / 11, 60, gradient, 30, output=each)[1] for each in (True, False))
        return head["weight_decay"] / hidden["weight_decay"]

    assert over_hidden(1) < 1.2 < 1.7 < over_hidden(0.1)


def with_new_head():
    model = built(lambda: mlp(128, 4, 128))
    model[0].weight.data.copy_(looking_trained(128, 128) / 25)
    return model


@pytest.mark.parametrize(("num_steps", "epochs", "factor"), [(1000, 4, 4), (None, None, 7)])
def test_a_new_head_is_held_back_on_a_pretrained_model_alone(num_steps, epochs, factor):
    def over_one_pass(make):
        def step_size(epochs):
            optimizer = torchlopt.Helm(model := make(), num_steps, epochs=epochs)
            train(model, optimizer, noise(512, 128), noise(512, 4), 8)
            return optimizer.stats["2.weight"]["step_size"]

        return step_size(epochs) / step_size(1)

    assert over_one_pass(with_new_head) < 1 / factor
    assert over_one_pass(lambda: built(lambda: mlp(128, 4, 128))) > 1 / 1.5


def test_the_step_of_a_new_head_does_not_jump_when_an_open_run_is_told_to_finish():
    optimizer, sizes = torchlopt.Helm(model := with_new_head()), []
    for steps in (30, 1):
        train(model, optimizer, noise(512, 128), noise(512, 4), steps)
        sizes.append(optimizer.stats["2.weight"]["step_size"])
        optimizer.finish_in(10)
    assert sizes[1] == pytest.approx(sizes[0], rel=0.3)


def test_a_new_head_still_reaches_large_targets():
    x = noise(2048, 128)
    y = 100 * (with_new_head()[:2](x).detach() @ noise(128, 4, seed=1) / 8 + 1)
    adamw = fit(0.01, with_new_head(), x, y, 300)
    assert fit("Helm with epochs", with_new_head(), x, y, 300) < adamw
    assert fit("KFAC", with_new_head(), x, y, 300) < adamw
    told_nothing = torchlopt.Helm(model := with_new_head())
    assert train(model, told_nothing, x, y, 300) < adamw


def steps_of(param, epochs, gradient, steps=60, num_steps=60, output=False, **settings):
    groups = [{"params": [param := nn.Parameter(param.clone())], "output": output}]
    optimizer = torchlopt.Helm(groups, num_steps, epochs=epochs, **settings)
    for step in range(steps):
        param.grad = gradient(step)
        optimizer.step()
    return param.detach(), optimizer.stats["0"]


def random_gradient(step):
    return noise(128, 128, seed=step + 1)


@pytest.mark.parametrize(
    ("epochs", "settings"),
    [(1, {}), (0.2, {}), (5, {"weight_decay": 0.1}), (60, {"weight_decay": 0.1, "output": True})],
    ids=["one pass", "part of one", "the user's decay", "that of a head on one batch"],
)
def test_where_it_changes_nothing(epochs, settings):
    found, untold = (steps_of(noise(128, 128) / 11, each, random_gradient, **settings)[0] for each in (epochs, None))
    torch.testing.assert_close(found, untold, rtol=0, atol=1e-4)


# At its eighth step, a run with no end in sight is taken to have 54.
@pytest.mark.parametrize(("num_steps", "share_ahead"), [(60, 53 / 60), (None, 47 / 54)])
def test_a_fresh_matrix_decays_more_and_a_trained_one_steps_less(num_steps, share_ahead):
    def choices(param):
        return [steps_of(param, epochs, random_gradient, 8, num_steps)[1] for epochs in (4, None)]

    (fresh, fresh_untold), (trained, untold) = choices(noise(128, 128) / 11), choices(looking_trained(128, 128).float())
    assert fresh["weight_decay"] > 3 * fresh_untold["weight_decay"]
    assert trained["weight_decay"] == pytest.approx(untold["weight_decay"], rel=0.05)
    assert trained["step_size"] == pytest.approx(untold["step_size"] * 4**-0.5 * share_ahead**1.875, rel=0.05)


@pytest.mark.parametrize("steps", [1, 51, 76])
def test_a_trained_matrix_takes_most_of_its_way_in_the_first_passes(steps):
    def step_size(epochs):
        # With no gradient along its path, the gain is the same in both runs.
        param, still = looking_trained(128, 128).float(), torch.zeros(128, 128)
        return steps_of(param, epochs, lambda _: still, steps, 100, weights=HAND_MADE)[1]["step_size"]

    share_ahead = 1 - (steps - 1) / 100
    assert step_size(2) / step_size(None) == pytest.approx(2**-0.5 * share_ahead**1.25, rel=0.1)


@pytest.mark.parametrize(("trains_body", "factor"), [(True, 1 / 16), (False, 1 / 2)])
def test_a_trained_table_is_held_back_further_unless_it_is_all_that_can_learn(trains_body, factor):
    def step_size(epochs):
        model = built(lambda: nn.Sequential(nn.Embedding(256, 128), nn.Linear(128, 128), nn.Linear(128, 4)))
        model[0].weight.data.copy_(looking_trained(256, 128) / 25)
        model[1].weight.data.copy_(looking_trained(128, 128) / 25)
        model[1].requires_grad_(trains_body)
        train(model, optimizer := torchlopt.Helm(model, 1000, epochs=epochs), torch.arange(256), noise(256, 4), 2)
        return optimizer.stats["0.weight"]["step_size"]

    assert step_size(4) / step_size(None) == pytest.approx(factor, rel=0.1)


def test_a_fine_tuning_that_counts_on_early_stopping_still_moves():
    param = looking_trained(128, 128).float()
    many, untold = (steps_of(param, each, random_gradient, 8, 10**5)[1]["step_size"] for each in (1000, None))
    assert many > untold / 6


def test_masked_entries_stay_where_they_are():
    param, mask = noise(128, 128) / 11, noise(128, 128, seed=99) > 0
    found = steps_of(param, 6, lambda step: random_gradient(step) * mask)[0]
    assert_same(found[~mask], param[~mask])


@pytest.mark.parametrize(("epochs", "output"), [(6, False), (60, True)], ids=["batches", "a head on one batch"])
def test_the_kernel_and_the_plain_path_agree(epochs, output):
    param = noise(128, 128) / 11

    def falling(step):
        return 0.8**step * random_gradient(step)

    fused, plain = (steps_of(param, epochs, falling, 20, output=output, fused=on)[0] for on in (True, False))
    assert (fused - plain).norm() < 1e-3 * (plain - param).norm()


@pytest.mark.parametrize(("saved", "given", "used"), [(5, None, 5), (None, 5, 5), (2, 5, 5), (None, None, None)])
def test_a_resumed_run_keeps_its_epochs_unless_it_is_given_others(saved, given, used):
    model = built(lambda: mlp(8, 2))
    train(model, first := torchlopt.Helm(model, 50, epochs=saved), noise(64, 8), noise(64, 2), 2)
    (second := torchlopt.Helm(model, 50, epochs=given)).load_state_dict(first.state_dict())
    second.add_param_group({"params": [nn.Parameter(noise(3, 3))]})
    assert {group.get("epochs") for group in second.param_groups} == {used}


@pytest.mark.parametrize("epochs", [0, -1, float("inf"), "3", True])
def test_bad_epochs_are_refused(epochs):
    with pytest.raises(ValueError, match="epochs must be"):
        torchlopt.Helm(mlp(2, 2), 10, epochs=epochs)
