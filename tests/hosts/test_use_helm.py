"""`use_helm` on the trainers of transformers, TRL and sentence-transformers, with tiny models."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file

from tests.hosts.problem import ROWS, STEPS, X, Y, rows_of, train
from torchlopt import Helm

pytestmark = pytest.mark.slow
WORDS = ["[PAD]", "[UNK]", "[EOS]", *"abcdefgh"]
TEXTS = [" ".join(WORDS[3 + (row * place) % 8] for place in range(1, 5)) for row in range(16)]
QUIET = {"use_cpu": True, "bf16": False, "disable_tqdm": True}


def use_helm(trainer, **arguments):
    from torchlopt.hosts.transformers import use_helm

    return use_helm(trainer, **arguments)


def plain(folder, **settings):
    import transformers

    from tests.hosts.trainers import WithLoss

    fixed = {"max_steps": STEPS, "per_device_train_batch_size": ROWS, "train_sampling_strategy": "sequential"}
    arguments = transformers.TrainingArguments(folder, max_grad_norm=0, **QUIET | fixed | settings)
    data = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]
    return transformers.Trainer(WithLoss(), arguments, train_dataset=data, eval_dataset=data)


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(WORDS, range(11), strict=True)), "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", eos_token="[EOS]")


def with_trl(kind, folder, **settings):
    import datasets
    import peft
    import transformers
    import trl

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=11, n_embd=16, n_layer=1, n_head=2, bos_token_id=2, eos_token_id=2)
    pairs = {"prompt": TEXTS, "chosen": [" a b"] * 16, "rejected": [" b a"] * 16}
    return getattr(trl, f"{kind}Trainer")(
        transformers.GPT2LMHeadModel(config),
        args=getattr(trl, f"{kind}Config")(folder, **QUIET, **settings),
        train_dataset=datasets.Dataset.from_dict({"text": TEXTS} if kind == "SFT" else pairs),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True),
    )


def with_sentence_transformers(kind, folder, **settings):
    import datasets
    import sentence_transformers as st
    import transformers
    from sentence_transformers.sentence_transformer.losses import SoftmaxLoss

    torch.manual_seed(0)
    config = transformers.DistilBertConfig(vocab_size=11, n_layers=1, n_heads=2, dim=16, hidden_dim=16)
    transformers.DistilBertModel(config).save_pretrained(folder / "m")
    tokenizer().save_pretrained(folder / "m")
    model = st.SentenceTransformer(str(folder / "m"))
    data = datasets.Dataset.from_dict({"first": TEXTS, "second": TEXTS[::-1], "label": [0, 1] * 8})
    loss = SoftmaxLoss(model, 16, 2)
    if kind == "two losses":
        data, loss = {"a": data, "b": copy.deepcopy(data)}, {"a": loss, "b": SoftmaxLoss(model, 16, 2)}
    arguments = st.SentenceTransformerTrainingArguments(str(folder), **QUIET, **settings)
    return st.SentenceTransformerTrainer(model, arguments, data, loss=loss)


def trainable(trainer):
    loss = getattr(trainer, "loss", trainer.model)
    modules = torch.nn.ModuleList(loss.values() if isinstance(loss, dict) else [loss])
    return {name: param.detach().clone() for name, param in modules.named_parameters() if param.requires_grad}


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("kind", ["SFT", "DPO", "SoftmaxLoss", "two losses"])
def test_every_trainable_parameter_moves_and_a_killed_run_resumes_to_the_same_weights(kind, average, tmp_path):
    def build():
        host = with_trl if kind in ("SFT", "DPO") else with_sentence_transformers
        return use_helm(host(kind, tmp_path, max_steps=12, save_steps=8, logging_steps=4), average=average)

    start = trainable(unbroken := build())
    unbroken.train()
    assert [name for name, param in trainable(unbroken).items() if param.equal(start[name])] == []
    (resumed := build()).train(resume_from_checkpoint=str(tmp_path / "checkpoint-8"))
    torch.testing.assert_close(trainable(resumed), trainable(unbroken), rtol=0, atol=0)
    # Only DPO's default rate is a limit.
    assert (unbroken.state.log_history[0]["step_size_max"] <= 1e-6) == (kind == "DPO")


def test_a_rate_for_some_parameters_limits_those_alone(tmp_path):
    trainer = with_sentence_transformers("", tmp_path, max_steps=4, learning_rate_mapping={"classifier": 1e-7})
    use_helm(trainer).train()
    stats = trainer.optimizer.optimizer.stats
    assert {name for name, own in stats.items() if own["step_size"] < 2e-7} == {
        "loss.classifier.weight",
        "loss.classifier.bias",
    }


@pytest.mark.parametrize("settings", [{}, {"weight_decay": 0.5}, {"learning_rate": 1e-4}])
def test_it_gives_what_loss_trainer_does(settings, tmp_path):
    from tests.hosts.trainers import with_hugging_face

    use_helm(trainer := plain(tmp_path, **settings)).train()
    arguments = settings | {"lr_scheduler_type": "linear"}
    expected = with_hugging_face("", tmp_path, arguments=arguments, optimizer_cls_and_kwargs=(Helm, {}))
    torch.testing.assert_close(list(trainer.model.parameters()), expected, rtol=0, atol=1e-9)


def test_validation_checkpoints_the_best_model_and_the_result_are_the_average(tmp_path):
    each_step = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "logging_steps": 1, "max_steps": 10}
    trainer = use_helm(plain(tmp_path, load_best_model_at_end=True, **each_step), average=True)
    helm, averages = Helm(net := copy.deepcopy(trainer.model.net), 10, epochs=10 / STEPS, average=True), []
    trainer.train()
    logs = json.loads((tmp_path / "checkpoint-10/trainer_state.json").read_text())["log_history"]
    for step in range(10):
        train(net, helm, [rows_of(step % STEPS)])
        assert logs[2 * step]["step_size_max"] == pytest.approx(max(own["step_size"] for own in helm.stats.values()))
        with helm.averaged():
            assert logs[2 * step + 1]["eval_loss"] == pytest.approx((net(X) - Y).square().mean().item())
            averages.append({f"net.{name}": value.clone() for name, value in net.state_dict().items()})
        torch.testing.assert_close(load_file(tmp_path / f"checkpoint-{step + 1}/model.safetensors"), averages[-1])
    trainer.evaluate()
    trainer.save_model()
    for found in (dict(trainer.model.state_dict()), load_file(tmp_path / "model.safetensors")):
        torch.testing.assert_close(found, averages[trainer.state.best_global_step - 1])


@pytest.mark.parametrize(
    ("spoil", "arguments", "message"),
    [
        (lambda trainer: setattr(trainer, "is_deepspeed_enabled", True), {}, "under DeepSpeed.*FSDP2"),
        (lambda trainer: setattr(trainer, "is_fsdp_enabled", True), {}, "under FSDP1"),
        (lambda trainer: setattr(trainer.args, "optim", "adalomo"), {}, "during the backward pass"),
        (lambda trainer: trainer.create_optimizer(), {}, "has an optimizer already"),
        (lambda trainer: None, {"averaged": True}, "unknown argument 'averaged'"),
    ],
)
def test_what_it_cannot_serve_is_refused_at_once(spoil, arguments, message, tmp_path):
    spoil(trainer := plain(tmp_path))
    with pytest.raises((ValueError, TypeError), match=message):
        use_helm(trainer, **arguments)
    assert type(trainer).__name__ == "Trainer"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"max_steps": -1, "num_train_epochs": 2}, 2),
        ({"max_steps": -1, "num_train_epochs": 2, "learning_rate": 1e-4}, 2),
        ({"max_steps": 9}, 1.5),
        ({"max_steps": 9, "gradient_accumulation_steps": 2}, 3),
    ],
)
def test_it_supplies_the_epochs(settings, expected, tmp_path):
    (trainer := use_helm(plain(tmp_path, **settings))).train()
    assert {group["epochs"] for group in trainer.optimizer.param_groups} == {expected}


def test_a_stream_has_no_epochs(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"x": x, "labels": y} for x, y in zip(X, Y, strict=True))

    trainer = use_helm(plain(tmp_path))
    trainer.train_dataset = Stream()
    trainer.train()
    assert "epochs" not in trainer.optimizer.param_groups[0]
