"""The problem under each trainer. With several ranks, each takes its share of every batch."""

import accelerate
import lightning
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import torchlopt
from tests.hosts.problem import BUILDERS, ROWS, STEPS, X, Y, loss_on, make_model
from torchlopt import hosts
from torchlopt.hosts.lightning import LossCallback
from torchlopt.hosts.transformers import LossTrainer, use_helm


def optimizer_for(name, model, wrapped):
    return torchlopt.MultiSteps(BUILDERS[name](model), wrapped) if wrapped else BUILDERS[name](model)


def loader(size):
    return DataLoader(range(len(X)), size)


class Lit(lightning.LightningModule):
    def __init__(self, name, dtype, wrapped):
        super().__init__()
        self.net, self.name, self.wrapped = make_model(dtype), name, wrapped

    def training_step(self, rows, _):
        return loss_on(self.net, rows)

    def configure_optimizers(self):
        return optimizer_for(self.name, self.net, self.wrapped)


def with_lightning(name, folder, k=1, wrapped=0, stop=None, ranks=1, dtype=torch.float64, module=Lit, **options):
    def fit(steps, **resume):
        model, calls = module(name, dtype, wrapped), wrapped or 1
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=ranks,
            max_steps=steps * calls,
            accumulate_grad_batches=k,
            callbacks=[LossCallback()],
            enable_model_summary=False,
            **quiet,
            # A strategy serves one trainer only.
            **{key: value() if key == "strategy" and callable(value) else value for key, value in options.items()},
        )
        rank = torch.distributed.get_rank() if ranks > 1 else 0
        # A resumed epoch counts on from where it stopped, but reads its loader from the start.
        rows = torch.arange(len(X)).roll(-stop * ROWS if resume else 0)[rank::ranks]
        trainer.fit(model, DataLoader(rows, ROWS // (k * calls * ranks)), **resume)
        return trainer, model

    if stop:
        fit(stop)[0].save_checkpoint(folder / "stop.ckpt")
    return list(fit(STEPS, **{"ckpt_path": folder / "stop.ckpt"} if stop else {})[1].parameters())


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = make_model()

    def forward(self, x, labels):
        return {"loss": (logits := self.net(x)).sub(labels).square().mean(), "logits": logits}


def with_hugging_face(name, folder, k=1, wrapped=0, stop=None, ranks=1, arguments=None, **options):
    def fit(**resume):
        model, calls = WithLoss(), wrapped or 1
        settings = transformers.TrainingArguments(
            folder,
            max_steps=STEPS * calls,
            per_device_train_batch_size=ROWS // (k * calls * ranks),
            gradient_accumulation_steps=k,
            train_sampling_strategy="sequential",
            max_grad_norm=0,
            save_strategy="steps" if stop else "no",
            save_steps=stop or 1,
            use_cpu=True,
            disable_tqdm=True,
            **{"lr_scheduler_type": "constant"} | (arguments or {}),
        )
        data = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]
        if name == "use_helm":
            use_helm(transformers.Trainer(model, settings, None, data, data), average=True).train(**resume)
            return list(model.parameters())
        given = options or {"optimizers": (optimizer_for(name, model, wrapped), None)}
        given = {key: value(model) if callable(value) else value for key, value in given.items()}
        LossTrainer(model, settings, train_dataset=data, **given).train(**resume)
        return list(model.parameters())

    unbroken = fit()
    return fit(resume_from_checkpoint=str(folder / f"checkpoint-{stop}")) if stop else unbroken


def with_accelerate(name, folder, k=1, wrapped=0, stop=None, ranks=1, **options):
    def prepared():
        accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=k, **options), make_model()
        size = ROWS // (k * (wrapped or 1) * ranks)
        return accelerator, *accelerator.prepare(model, optimizer_for(name, model, wrapped), loader(size))

    accelerator, model, optimizer, batches = prepared()
    losses = []
    for number, rows in enumerate(batches):
        if stop and number == stop * k:
            accelerator.save_state(folder)
            accelerator, model, optimizer, _ = prepared()
            accelerator.load_state(folder)
        with accelerator.accumulate(model):
            losses.append(loss_on(model, rows))
            accelerator.backward(losses[-1])
            hosts.observe_loss(optimizer, sum(losses[-k:]) / k)
            optimizer.step()
            optimizer.zero_grad()
    return list(model.parameters())


HOSTS = {"lightning": with_lightning, "hugging_face": with_hugging_face, "accelerate": with_accelerate}
