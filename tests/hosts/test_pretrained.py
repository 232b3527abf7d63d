"""distilgpt2 is fine-tuned under Hugging Face's Trainer, is stopped, and resumes from the Trainer's checkpoint."""

import pydoc_data.topics
import shutil

import pytest
import torch

import torchlopt
from tests.helpers import assert_same, reference_path

pytestmark = pytest.mark.slow
NAME, STEPS = "distilbert/distilgpt2", 4


def kfac(model):
    return torchlopt.KFAC(model, lr=0.03, max_factor_size=1024)


def learned(model):
    return torchlopt.LearnedOptimizer(model, reference_path("celo/theta.state"), STEPS, lr=0.1)


def shipped(model):
    return torchlopt.LearnedOptimizer(model.parameters(), num_steps=STEPS)


@pytest.mark.parametrize("build", [kfac, learned, shipped])
def test_it_fine_tunes_and_resumes_to_the_same_bits(build, tmp_path):
    import transformers

    from torchlopt.hosts.transformers import LossTrainer

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    except OSError:
        pytest.skip(f"{NAME} cannot be downloaded")
    rows = torch.tensor(tokenizer(pydoc_data.topics.topics["assignment"][:3000]).input_ids[:512]).view(-1, 32)

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = control.should_training_stop = state.global_step == STEPS // 2

    def fine_tuned(callbacks=(), **resume):
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
        settings = {"max_grad_norm": 0, "lr_scheduler_type": "constant", "save_strategy": "no", "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path, max_steps=STEPS, per_device_train_batch_size=4, **settings)
        data, optimizers = [{"input_ids": row, "labels": row} for row in rows], (build(model), None)
        LossTrainer(model, arguments, train_dataset=data, optimizers=optimizers, callbacks=list(callbacks)).train(
            **resume
        )
        return model.eval()

    fine_tuned([Stop()])
    resumed = fine_tuned(resume_from_checkpoint=True)
    shutil.rmtree(tmp_path)
    assert_same(resumed.state_dict(), fine_tuned().state_dict())
    with torch.no_grad():
        before = transformers.AutoModelForCausalLM.from_pretrained(NAME)(rows, labels=rows).loss
        assert resumed(rows, labels=rows).loss < before - 0.1
