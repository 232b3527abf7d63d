"""`torchlopt train`: one task, one optimizer, an ordinary PyTorch loop."""

import json
import math
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from torchlopt._checks import check_count
from torchlopt._files import write_atomically
from torchlopt._random import drawing_from, stream
from torchlopt._tree import tree_index
from torchlopt.experiments.launch import build, choose_device, launch, record_config, setting_up
from torchlopt.tasks import ModuleTask
from torchlopt.tasks.batches import draw_batches


def main() -> None:
    """Run the command."""
    launch(_run, "train")


def training_losses(
    task: ModuleTask, module: nn.Module, optimizer: torch.optim.Optimizer, steps: int, seed: int
) -> Iterator[Tensor]:
    """Train, and yield each step's loss. One seed gives every optimizer the same batches and dropout."""
    device = next(module.parameters()).device
    batches, dropout = stream(seed, "batches", device=device), stream(seed, "dropout", device=device)
    for _ in range(steps):
        x, y = tree_index(draw_batches(task.datasets.train, batches, 1, device), 0)

        def closure(x: Tensor = x, y: Tensor = y) -> Tensor:
            optimizer.zero_grad()
            with drawing_from(dropout):
                loss = task.loss_fn(module(x), y)
            loss.backward()
            return loss.detach()

        yield optimizer.step(closure)  # type: ignore[arg-type, misc]


@torch.no_grad()
def _validation_loss(task: ModuleTask, module: nn.Module, batches: int) -> float | None:
    if task.datasets.outer_valid is None:
        return None
    device = next(module.parameters()).device
    data = draw_batches(task.datasets.outer_valid, stream("validation", device=device), batches, device)
    module.eval()
    losses = [task.loss_fn(module(x), y) for x, y in (tree_index(data, index) for index in range(batches))]
    return float(torch.stack(losses).mean())


def _run(config: DictConfig, folder: Path) -> None:
    with setting_up():
        check_count("valid_batches", config.valid_batches)
        device, task = choose_device(config.device), build(config.task)
        if not isinstance(task, ModuleTask):
            raise TypeError(f"task must build a torchlopt.tasks.ModuleTask, got {type(task).__name__}.")
        module = task.make_module(stream(config.seed, "module")).to(device)
        optimizer = build(config.optimizer, module.parameters())
        record_config(config, folder)
    losses: list[float] = []
    unread: list[Tensor] = []
    steps, log_every, start = config.steps, config.log_every, time.perf_counter()
    with SummaryWriter(str(folder)) as writer, tqdm(total=steps, desc=task.name, disable=not config.progress) as bar:
        for step, loss in enumerate(training_losses(task, module, optimizer, steps, config.seed), start=1):
            unread.append(loss)
            if step % log_every == 0 or step == steps:
                losses += torch.stack(unread).tolist()
                recent = sum(losses[-len(unread) :]) / len(unread)
                writer.add_scalar("train/loss", recent, step)
                bar.set_postfix(loss=f"{recent:.4f}", refresh=False)
                bar.update(len(unread))
                unread.clear()
        result = {"seconds": time.perf_counter() - start, "mean_loss": sum(losses) / steps, "final_loss": recent}
        if (valid_loss := _validation_loss(task, module, config.valid_batches)) is not None:
            writer.add_scalar("valid/loss", valid_loss, steps)
            result["valid_loss"] = valid_loss
    record = {name: _json_number(value) for name, value in result.items()} | {"losses": list(map(_json_number, losses))}
    write_atomically(folder / "result.json", json.dumps({"format_version": 1, **record}).encode())
    print(", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in result.items()), f"\nSaved in {folder}")
    if not math.isfinite(recent):
        print("The run diverged. Lower optimizer.lr.")


def _json_number(value: float) -> float | None:
    return value if math.isfinite(value) else None
