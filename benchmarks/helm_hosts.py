"""Each host with its default settings, and then with Helm in one changed line. It prints the table of docs/hosts.md.

python benchmarks/helm_hosts.py [task ...] [--results FILE]

It needs the extra `dev`, Debian's wordnet-base and dataset-fashion-mnist, and two small pretrained models.
"""

import argparse
import copy
import functools
import random
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from stored_runs import Scores, StoredRuns

import torchlopt

RESULTS = Path(__file__).parent / "results/helm/hosts.json"
NAMES = "default", "helm"
LANGUAGE_MODEL, ENCODER = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"
# What a run on a CPU needs, and what writes nothing. No setting of the optimizer is among them.
QUIET: dict[str, Any] = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
QUIET["activation_checkpointing"] = False


@functools.cache
def nouns() -> list[tuple[str, str, int]]:
    """WordNet's, each with a short definition and the number of its category, in a fixed random order."""
    rows = []
    for line in Path("/usr/share/wordnet/data.noun").read_text().splitlines():
        if not line.startswith(" "):
            fields, definition = line.split(), line.partition("| ")[2].partition(";")[0].strip()
            if 4 <= len(definition.split()) <= 8:
                rows.append((fields[4].replace("_", " "), definition, int(fields[1]) - 3))
    return random.Random(0).sample(rows, len(rows))


def trained(trainer: Any, with_helm: bool) -> Any:
    from transformers import PrinterCallback

    from torchlopt.hosts.transformers import use_helm

    trainer.remove_callback(PrinterCallback)
    if with_helm:
        use_helm(trainer)
    trainer.train()
    return trainer


def sft(seed: int, with_helm: bool) -> Scores:
    """Three epochs of LoRA on 128 definitions."""
    import datasets
    import peft
    import trl

    rows = [{"prompt": f"{word}:", "completion": f" {definition}"} for word, definition, _ in nouns()[:256]]
    train, held_out = datasets.Dataset.from_list(rows[:128]), datasets.Dataset.from_list(rows[128:])
    config = trl.SFTConfig(tempfile.mkdtemp(), seed=seed, **QUIET)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    trainer = trl.SFTTrainer(LANGUAGE_MODEL, config, train_dataset=train, eval_dataset=held_out, peft_config=lora)
    return {"loss": trained(trainer, with_helm).evaluate()["eval_loss"]}


@functools.cache
def small_language_model() -> tuple[Any, Any]:
    """A GPT-2 of two layers, and its tokenizer. AdamW trains it on definitions that the other tasks do not use."""
    import tokenizers
    import transformers

    texts, subwords = (
        [f"{word}: {definition}" for word, definition, _ in nouns()[4000:]],
        tokenizers.ByteLevelBPETokenizer(),
    )
    subwords.train_from_iterator(texts, 512, special_tokens=["<end>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=subwords._tokenizer, eos_token="<end>")
    tokens = torch.tensor(tokenizer("<end>".join(texts))["input_ids"])
    sizes: dict[str, Any] = {"vocab_size": 512, "n_positions": 128, "n_embd": 96, "n_layer": 2, "n_head": 4}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
        optimizer = torch.optim.AdamW(model.parameters())
        for step, starts in enumerate(torch.randint(len(tokens) - 48, (1000, 16, 1))):
            optimizer.param_groups[0]["lr"] = 3e-3 * min((step + 1) / 50, 1 - step / 1000)
            model(rows := tokens[starts + torch.arange(48)], labels=rows).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return model, tokenizer


def dpo(seed: int, with_helm: bool, is_long: bool) -> Scores:
    """Three epochs in which a definition is preferred to its words in reverse order.

    The long run has 1,000 pairs and the small model, and the short one 48 and distilgpt2.
    """
    import datasets
    import transformers
    import trl

    if is_long:
        model, tokenizer = copy.deepcopy(small_language_model())
        text = "<end>".join(f"{word}: {definition}" for word, definition, _ in nouns()[3000:4000])
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL)
        tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
        text = " ".join(Path(__file__).parents[1].joinpath("LICENSE").read_text().split())
    size, tokens = (1000, 9600) if is_long else (48, 1056)
    ordinary = torch.tensor(tokenizer(text)["input_ids"][:tokens]).view(-1, 48)
    rows = [
        {"prompt": f"{word}:", "chosen": f" {definition}", "rejected": f" {' '.join(definition.split()[::-1])}"}
        for word, definition, _ in nouns()[: 2 * size]
    ]
    train, held_out = datasets.Dataset.from_list(rows[:size]), datasets.Dataset.from_list(rows[size:])
    config = trl.DPOConfig(tempfile.mkdtemp(), seed=seed, precompute_ref_log_probs=True, **QUIET)
    trainer = trl.DPOTrainer(
        model, None, config, train_dataset=train, eval_dataset=held_out, processing_class=tokenizer
    )

    @torch.no_grad()
    def loss_on_text() -> float:
        logits = model.eval()(ordinary).logits[:, :-1].flatten(0, 1)
        return F.cross_entropy(logits, ordinary[:, 1:].flatten(), reduction="none").double().mean().item()

    before = loss_on_text()
    trained(trainer, with_helm).evaluate()
    last = trainer.state.log_history[-1]
    return {"accuracy": last["eval_rewards/accuracies"], "loss": last["eval_loss"], "rise": loss_on_text() - before}


def sentence_transformers(seed: int, with_helm: bool) -> Scores:
    """Three epochs of `SoftmaxLoss`, from 320 words and their definitions to WordNet's 26 categories."""
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import SoftmaxLoss

    rows = [{"word": word, "definition": definition, "label": label} for word, definition, label in nouns()[:832]]
    train, held_out = datasets.Dataset.from_list(rows[:320]), datasets.Dataset.from_list(rows[320:])
    model, config = (
        st.SentenceTransformer(ENCODER),
        st.SentenceTransformerTrainingArguments(tempfile.mkdtemp(), seed=seed, **QUIET),
    )
    loss = SoftmaxLoss(model, 384, 26)
    trainer = st.SentenceTransformerTrainer(model, config, train, held_out, loss=loss)
    return {"loss": trained(trainer, with_helm).evaluate()["eval_loss"]}


def diffusion(seed: int, with_helm: bool) -> Scores:
    """The settings of diffusers' train_unconditional.py, for 1,000 steps of a small U-Net on 8x8 digits."""
    import accelerate
    import diffusers
    from sklearn.datasets import load_digits

    images = torch.tensor(load_digits().images, dtype=torch.float32).unsqueeze(1) / 8 - 1
    blocks: dict[str, Any] = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    model: Any = diffusers.UNet2DModel(
        8, 1, 1, layers_per_block=1, block_out_channels=(16, 32), norm_num_groups=8, **blocks
    )
    noising: Any = diffusers.DDPMScheduler()
    kind: Any = torchlopt.Helm if with_helm else torch.optim.AdamW
    optimizer = kind(model.parameters(), lr=1e-4, betas=(0.95, 0.999), weight_decay=1e-6, eps=1e-8)
    scheduler = diffusers.get_scheduler("cosine", optimizer, num_warmup_steps=500, num_training_steps=1000)
    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)

    def loss_on(clean: torch.Tensor) -> torch.Tensor:
        noise, times = torch.randn_like(clean), torch.randint(1000, (len(clean),))
        return F.mse_loss(model(noising.add_noise(clean, noise, times), times).sample, noise)

    for rows in torch.randint(1500, (1000, 16)):
        accelerator.backward(loss_on(images[rows]))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    torch.manual_seed(0)
    with torch.no_grad():
        return {"loss": loss_on(images[1500:].repeat(8, 1, 1, 1)).item()}


def reinforcement(seed: int, with_helm: bool, algorithm: str, environment: str, steps: int) -> Scores:
    """The mean return of 20 episodes after training."""
    import stable_baselines3 as sb3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    keywords = {"optimizer_class": torchlopt.Helm} if with_helm else None
    agent = getattr(sb3, algorithm)("MlpPolicy", environment, seed=seed, policy_kwargs=keywords).learn(steps)
    returns: Any = evaluate_policy(agent, make_vec_env(environment, seed=1000), 20)
    return {"return": returns[0]}


def skorch_mlp(seed: int, with_helm: bool) -> Scores:
    """Ten epochs of an MLP on 10,000 images of Fashion-MNIST, with 5,000 more to test on."""
    import skorch

    from torchlopt.tasks.data.idx import read_idx

    folder = Path("/usr/share/datasets/fashion-mnist")
    x = read_idx(folder / "train-images-idx3-ubyte.gz", 3)[:15000].flatten(1) / 255
    y = read_idx(folder / "train-labels-idx1-ubyte.gz", 1)[:15000].long()
    module = torch.nn.Sequential(
        torch.nn.Linear(784, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10), torch.nn.Softmax(1)
    )
    net = skorch.NeuralNetClassifier(module, verbose=0, **{"optimizer": torchlopt.Helm} if with_helm else {})
    return {"accuracy": net.fit(x[:10000].numpy(), y[:10000].numpy()).score(x[10000:].numpy(), y[10000:].numpy())}


TASKS: dict[str, Callable[[int, bool], Scores]] = {
    "sft": sft,
    "dpo_long": functools.partial(dpo, is_long=True),
    "dpo_short": functools.partial(dpo, is_long=False),
    "sentence_transformers": sentence_transformers,
    "diffusers": diffusion,
    "ppo": functools.partial(reinforcement, algorithm="PPO", environment="CartPole-v1", steps=20_000),
    "sac": functools.partial(reinforcement, algorithm="SAC", environment="Pendulum-v1", steps=4000),
    "skorch": skorch_mlp,
}


def run(task: str, seed: int, with_helm: bool) -> Scores:
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    torch.manual_seed(seed)
    return TASKS[task](seed, with_helm)


def table(tasks: list[str], runs: StoredRuns) -> str:
    lines = ["| Task | Metric | The host's optimizer | Helm |", "|---|---|---|---|"]
    for task in tasks:
        pairs = [
            [runs.get(f"{task}/{name}/{seed}", functools.partial(run, task, seed, name == "helm")) for name in NAMES]
            for seed in range(3)
        ]
        sides = list(zip(*pairs, strict=True))
        for metric in sides[0][0]:
            values = [[scores[metric] for scores in side] for side in sides]
            digits = 0 if metric == "return" else 4
            cells = [
                f"{statistics.fmean(each):.{digits}f} ±{(max(each) - min(each)) / 2:.{digits}f}" for each in values
            ]
            lines.append(f"| `{task}` | {metric} | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--results", type=Path, default=RESULTS, help="runs that it holds are not repeated")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(table(arguments.tasks, StoredRuns(arguments.results)))
