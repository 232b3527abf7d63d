"""K-FAC's defaults beside tuned AdamW and Muon on two transformers, by validation loss. Each run is a process.

    python benchmarks/kfac_transformers.py language_model     a Llama, 384 wide, in one pass over Python's own source
    python benchmarks/kfac_transformers.py distilbert         fine-tuning: which package is this docstring from?

The peers' trials are kept under --trials. K-FAC and the best AdamW then run again, for their time and memory.
"""

import argparse
import ast
import json
import multiprocessing
import resource
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import torch
import transformers
from torch import Tensor

import torchlopt
from torchlopt.experiments.muon import Muon

LIBRARY = Path(sysconfig.get_path("stdlib"))
PACKAGES = ("asyncio", "email", "logging", "unittest", "tkinter", "multiprocessing", "xml", "importlib")


class Problem(NamedTuple):
    model: Any
    train: list[dict[str, Tensor]]
    valid: list[dict[str, Tensor]]


class Outcome(NamedTuple):
    valid_loss: float
    seconds: float
    megabytes: float


def sources(package: str) -> list[str]:
    return [path.read_text("utf-8") for path in sorted((LIBRARY / package).rglob("*.py")) if "test" not in path.parts]


def language_model() -> Problem:
    """200 steps of 16 x 64 tokens, from a vocabulary of 4,096."""
    texts = [text for package in PACKAGES for text in sources(package)]
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, 4096, show_progress=False)
    rows = torch.tensor([token for text in texts for token in tokenizer.encode(text).ids]).unfold(0, 64, 64)
    batches = [{"input_ids": each, "labels": each} for each in rows[torch.randperm(len(rows))].split(16)]
    sizes: dict[str, Any] = {"hidden_size": 384, "intermediate_size": 1024, "vocab_size": 4096}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=6)
    return Problem(transformers.LlamaForCausalLM(config), batches[20:220], batches[:20])


def distilbert() -> Problem:
    """100 steps of 16 x 32 tokens, with a new head."""
    name, documented = "distilbert/distilbert-base-uncased", (ast.Module, ast.ClassDef, ast.FunctionDef)
    labels = {
        docstring: label
        for label, package in enumerate(PACKAGES)
        for text in sources(package)
        for node in ast.walk(ast.parse(text))
        if isinstance(node, documented) and (docstring := ast.get_docstring(node))
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(list(labels), max_length=32, truncation=True, padding=True, return_tensors="pt")
    columns = {key: tokens[key] for key in ("input_ids", "attention_mask")} | {
        "labels": torch.tensor([*labels.values()])
    }
    batches = [{key: each[rows] for key, each in columns.items()} for rows in torch.randperm(len(labels)).split(16)]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(PACKAGES))
    return Problem(model, batches[25:125], batches[:25])


PROBLEMS = {"language_model": language_model, "distilbert": distilbert}
MIDDLE_RATES = {"language_model": {"adamw": 2e-3, "muon": 4e-3}, "distilbert": {"adamw": 2e-4}}
OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "adamw": lambda model, lr: torch.optim.AdamW(model.parameters(), lr, fused=True),
    "muon": lambda model, lr: Muon(model, lr, weight_decay=0.01),
    "kfac": lambda model, lr: torchlopt.KFAC(model, lr),
}


def train(problem: str, name: str, lr: float | None) -> Outcome:
    """With a warm-up over a tenth of the run, and a linear decay."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model, batches, valid = PROBLEMS[problem]()
    optimizer = OPTIMIZERS[name](model.train(), lr)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    start = time.thread_time()
    for batch in batches:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
        schedule.step()
    seconds, megabytes = time.thread_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    with torch.no_grad():
        return Outcome(float(torch.stack([model.eval()(**batch).loss for batch in valid]).mean()), seconds, megabytes)


def in_a_process(problem: str, name: str, lr: float | None) -> Outcome:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        outcome = pool.apply(train, (problem, name, lr))
    print(problem, name, lr or "defaults", "{:.3f} | {:.0f} s | {:.0f} MB".format(*outcome), sep=" | ", flush=True)
    return outcome


def tuned(problem: str, name: str, folder: Path) -> tuple[float, Outcome]:
    """The best of rates a factor of 2 apart, with a worse one on either side."""

    def trial(lr: float) -> Outcome:
        if not (path := folder / f"{problem} {name} {lr}.json").exists():
            path.write_text(json.dumps(in_a_process(problem, name, lr)))
        return Outcome(*json.loads(path.read_text()))

    lr = MIDDLE_RATES[problem][name]
    while (best := min((lr, lr / 2, lr * 2), key=lambda rate: trial(rate).valid_loss)) != lr:
        lr = best
    return lr, trial(lr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problem", choices=PROBLEMS)
    parser.add_argument("--trials", type=Path, default=Path("outputs/kfac_transformers"))
    arguments = parser.parse_args()
    arguments.trials.mkdir(parents=True, exist_ok=True)
    best = {name: tuned(arguments.problem, name, arguments.trials) for name in MIDDLE_RATES[arguments.problem]}
    for name, (lr, outcome) in best.items():
        print(f"{name}, tuned: {outcome.valid_loss:.3f} at {lr}")
    ours, theirs = (
        in_a_process(arguments.problem, "kfac", None),
        in_a_process(arguments.problem, "adamw", best["adamw"][0]),
    )
    print(f"K-FAC over AdamW: time {ours.seconds / theirs.seconds:.2f}, memory {ours.megabytes / theirs.megabytes:.2f}")


if __name__ == "__main__":
    main()
