"""The parts of gpu_check.py, which runs each in a process of its own. A part reports rows as it finds them."""

import copy
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import footprint
import kfac_counts
import kfac_step
import launches
import torch
from learned_step import drop_in
from torch import nn

import torchlopt
from torchlopt import learned, tasks
from torchlopt.learned.kernels import dispatch

IS_TOY = not torch.cuda.is_available()
DEVICE = torch.device("cpu" if IS_TOY else "cuda")
_PERIODS: dict[str, Any] = {"curvature_update_period": 10, "inverse_update_period": 40}


def report(what: str, result: str, target: str = "", met: bool | None = None) -> None:
    print("\nROW", json.dumps([what, result, target, met]), flush=True)


def report_ratio(what: str, ratio: float, most: float | None) -> None:
    """A ratio of times, which a toy run does not judge."""
    met = None if IS_TOY or most is None else ratio <= most
    report(what, "(toy)" if IS_TOY else f"{ratio:.3f}", "" if most is None else f"at most {most:g}", met)


def model_of(name: str) -> Any:
    """With random weights, so that nothing is downloaded."""
    import transformers

    def llama(width: int, layers: int, heads: int, shared_heads: int, words: int) -> Any:
        sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_hidden_layers": layers}
        sizes |= {"num_attention_heads": heads, "num_key_value_heads": shared_heads, "vocab_size": words}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))  # type: ignore[arg-type]

    toy_gpt2: dict[str, Any] = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 32, "n_positions": 8}
    toy_resnet: dict[str, Any] = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
    with DEVICE:
        if name == "GPT-2":
            return transformers.GPT2LMHeadModel(transformers.GPT2Config(**toy_gpt2 if IS_TOY else {}))
        if name == "ResNet-50":
            config = transformers.ResNetConfig(**toy_resnet if IS_TOY else {"num_labels": 1000})
            return transformers.ResNetForImageClassification(config)
        if name == "Llama 1B":
            return llama(8, 1, 1, 1, 32) if IS_TOY else llama(2048, 22, 32, 4, 32000)
        return llama(32, 1, 2, 1, 256) if IS_TOY else llama(384, 6, 6, 2, 256)


def median_seconds(steps: dict[str, Callable[[], Any]], calls: int = 16, turns: int = 3) -> dict[str, float]:
    """They take turns, after one to warm up. `calls` is whole periods (Helm's first is 8), so rarer work counts."""
    calls, seconds = 1 if IS_TOY else calls, dict[str, list[float]]()
    for _ in range(1 if IS_TOY else 1 + turns):
        for name, step in steps.items():
            torch.get_device_module(DEVICE).synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                step()
            torch.get_device_module(DEVICE).synchronize()
            seconds.setdefault(name, []).append((time.perf_counter() - start) / calls)
    return {name: statistics.median(times[-turns:]) for name, times in seconds.items()}


def kernel_of(optimizer: Any) -> str:
    step = optimizer._cache["plan"].step
    return type(step.bound.kernel if hasattr(step, "bound") else step).__name__


def _pytest(title: str, selection: str, toy_selection: str, *paths: str, workers: int = 2) -> None:
    """On a GPU most of the time goes to compiling, which the workers share out."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", "-p", "no:cacheprovider", *paths]
    command += ["--tb=line", "--show-capture=no", "-n", str(0 if IS_TOY else workers)]
    result = subprocess.run([*command, "-k", toy_selection if IS_TOY else selection], stdout=subprocess.PIPE, text=True)
    print(result.stdout)
    report(title, result.stdout.splitlines()[-1].strip("= "), "all pass", result.returncode == 0)


def helm_tests() -> None:
    paths = [f"tests/helm/test_{name}.py" for name in ("kernels", "kinds", "controller", "small_state")]
    selections = "not CPUHelm and not cpu_kernel and not adamws", "TritonHelm and group"
    _pytest("Tests of Helm's kernels", *selections, *paths, workers=7)


def elementwise_tests() -> None:
    paths = "tests/learned/test_kernels.py", "tests/learned/test_triton_first_use.py"
    _pytest("Tests of the other kernels", "triton and not compile", "network_that_differs", *paths)


def optimizer_tests() -> None:
    _pytest("Tests of the classes and of graphs", "cuda", "reads_no_value and helm", "tests/optim", "tests/accumulate")


def other_tests() -> None:
    _pytest("Tests of K-FAC", "cuda", "replays_equal", "tests/kfac")


def meta_tests() -> None:
    _pytest("Tests of meta-training", "cuda and not compiling", "reads_nothing or one_launch", "tests/meta")


def training() -> None:
    """A Llama on the characters of Python's `email` package, through the Triton kernels and through the plain code."""
    title, kernel = "Helm on a Llama", "TritonHelm"
    steps, rows, length = (20, 8, 32) if IS_TOY else (200, 32, 256)
    text = tasks.load_python_code().train.long()
    torch.manual_seed(0)
    starts, first, curves = torch.randint(len(text) - length, (steps, rows, 1)), model_of("small Llama"), []
    for fused in (True, False):
        model, losses = copy.deepcopy(first), []
        optimizer = torchlopt.Helm(model, steps, fused=fused)
        for batch in text[starts + torch.arange(length)].to(DEVICE):
            optimizer.zero_grad()
            (loss := model(batch, labels=batch).loss).backward()
            optimizer.step()
            losses.append(loss.detach())
        curves.append(torch.stack(losses).view(-1, 1 if IS_TOY else 20).mean(1))
        if fused:
            report(f"{title}: the kernel that ran", kernel_of(optimizer), kernel, kernel_of(optimizer) == kernel)
    start, end, gap = float(curves[0][0]), float(curves[0][-1]), abs(float(curves[0][-1] / curves[1][-1]) - 1)
    report(f"{title}: loss over {steps} steps", f"{start:.3f} to {end:.3f}", "falls by a fifth", end < 0.8 * start)
    # On a GPU the losses are means over 20 steps. Two plain runs whose starts differ by 1e-5 end up to 5% apart.
    most = 1e-4 if IS_TOY else 0.1
    report(f"{title}: gap to the plain code's last loss", f"{gap:.1e}", f"at most {most:g}", gap <= most)


def counts() -> None:
    """On GPT-2's shapes and the meta device, with or without a GPU."""
    launched = len(launches.launches_of_a_step(footprint.helm, footprint.GPT2))
    report("Helm on GPT-2: launches", str(launched), "at most 25", launched <= 25)
    batched = launches.mean_plain_launches(footprint.helm, footprint.GPT2)
    report("Helm on GPT-2: mean launches, plain", f"{batched:.0f}", "at most 1000", batched <= 1000)
    for case, shapes in footprint.MEMORY_CASES.items():
        for path, most in {"Triton": 0.1, "plain": 1.0}.items():
            share = footprint.extra_memory(footprint.helm, shapes, triton=path == "Triton")
            report(f"Helm on {case}: extra memory, {path}", f"{share:.1%}", f"under {most:.0%}", share < most)
    state = footprint.state_bytes(footprint.STATE_CASES["Llama 7B"], torch.bfloat16, torch.int8)
    report("Helm on a 7B Llama: bytes of state a parameter, int8", f"{state:.2f}", "at most 1.6", state <= 1.6)
    _, preconditions, inverts = kfac_counts.gpt2_counts(16 if IS_TOY else 768).values()
    what = "K-FAC on GPT-2, a training step that"
    report(
        f"{what} preconditions: operations",
        str(preconditions.operations),
        "at most 900",
        preconditions.operations <= 900,
    )
    report(f"{what} preconditions: waits", str(preconditions.waits), "0", not preconditions.waits)
    report(f"{what} inverts: waits", str(inverts.waits), "at most 2", inverts.waits <= 2)


def steps() -> None:
    for name in ("GPT-2", "ResNet-50", "Llama 1B"):
        _compare_steps(name, list(model_of(name).parameters())[: 3 if IS_TOY else None])


def _compare_steps(name: str, params: list[nn.Parameter]) -> None:
    for param in params:
        param.grad = 0.01 * torch.randn_like(param)
    # torch's Muon takes only matrices, and leaves the rest to AdamW.
    matrices = [nn.Parameter(param.detach().flatten(1)) for param in params if param.ndim > 1]
    for matrix in matrices:
        matrix.grad = 0.01 * torch.randn_like(matrix)
    muon = (
        torch.optim.Muon(matrices, 1e-4),
        torch.optim.AdamW([{"params": [each for each in params if each.ndim < 2]}], fused=True),
    )
    adamw, loss = torch.optim.AdamW(params, 1e-4, fused=True), torch.ones((), device=DEVICE)
    velo = learned.VeLO(8, 2) if IS_TOY else learned.VeLO(512, 256)
    for rule, make, most in [
        ("Helm", footprint.helm, 2),
        ("Celo", drop_in(learned.Celo()), 4),
        ("VeLO", drop_in(velo), 4),
    ]:
        optimizer = make(params)
        timed: dict[str, Callable[[], Any]] = {"AdamW": adamw.step, rule: lambda ours=optimizer: ours.step(loss=loss)}  # type: ignore[misc]
        if rule == "Helm":
            timed["Muon"] = lambda: [each.step() for each in muon]
        seconds = median_seconds(timed)
        print("NOTE", name, kernel_of(optimizer), {key: f"{1e3 * value:.2f} ms" for key, value in seconds.items()})
        report_ratio(f"{name}: {rule}'s step over fused AdamW's", seconds[rule] / seconds["AdamW"], most)
        if rule == "Helm":
            report_ratio(f"{name}: {rule}'s step over Muon's", seconds[rule] / seconds["Muon"], 1)
        if not IS_TOY and seconds[rule] > most * seconds["AdamW"]:
            _print_profile(timed[rule])
    timed = {"AdamW": adamw.step, "Muon": lambda: [each.step() for each in muon]}
    timed |= {"plain": footprint.helm(params, fused=False).step}
    seconds = median_seconds(timed | {"int8": footprint.helm(params, momentum_dtype=torch.int8).step})
    print("NOTE", name, {key: f"{1e3 * value:.2f} ms" for key, value in seconds.items()})
    report_ratio(f"{name}: Helm's plain step over Muon's", seconds["plain"] / seconds["Muon"], 1)
    report_ratio(f"{name}: Helm's step in int8 over fused AdamW's", seconds["int8"] / seconds["AdamW"], 2)


def _print_profile(step: Callable[[], Any]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(16):
            step()
        torch.cuda.synchronize()
    longest = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)[:8]
    print("NOTE ms a step:", {event.key[:20]: round(event.device_time_total / 16e3, 3) for event in longest})


def training_step() -> None:
    """GPT-2 on 16 x 1,024 tokens under bf16 autocast."""
    model = model_of("GPT-2")
    batch = _tokens(model)
    helm = torchlopt.Helm(model, 10_000)
    optimizers = {"Helm": helm, "AdamW": torch.optim.AdamW(model.parameters(), 1e-4, fused=True)}
    seconds = median_seconds({name: _training_step(model, each, batch) for name, each in optimizers.items()})
    print("NOTE", kernel_of(helm), {key: f"{1e3 * value:.2f} ms" for key, value in seconds.items()})
    report_ratio("GPT-2: a training step with Helm over one with AdamW", seconds["Helm"] / seconds["AdamW"], 1.05)
    is_finite = all(math.isfinite(param.sum().item()) for param in model.parameters())
    is_sound = is_finite and not helm.skipped_steps
    report("GPT-2: those steps were taken", str(is_sound), "True", is_sound)


def kfac() -> None:
    """Whole training steps under bf16 autocast, measuring four times as often as the defaults do from step 240 on."""
    for name, tensor in {"GPT-2": _tokens, "ResNet-50": _images}.items():
        models = [model_of(name) for _ in range(2)]
        batch, ours = tensor(models[0]), torchlopt.KFAC(models[0], 0.01, **_PERIODS)
        adamw = torch.optim.AdamW(models[1].parameters(), 1e-4, fused=True)
        timed = {"K-FAC": _training_step(models[0], ours, batch), "AdamW": _training_step(models[1], adamw, batch)}
        seconds = median_seconds(timed, calls=_PERIODS["inverse_update_period"], turns=2)
        print("NOTE", name, {key: f"{1e3 * value:.2f} ms" for key, value in seconds.items()})
        report_ratio(
            f"{name}: a training step with K-FAC over one with AdamW", seconds["K-FAC"] / seconds["AdamW"], 1.25
        )
        report(f"{name}: K-FAC's skipped steps", str(ours.skipped_steps), "0", ours.skipped_steps == 0)
        if not IS_TOY and seconds["K-FAC"] > 1.25 * seconds["AdamW"]:
            _print_profile(timed["K-FAC"])


def kfac_jax() -> None:
    """The autoencoder, with curvature at every step and inverses at every fifth."""
    what = "Autoencoder: K-FAC's step over kfac-jax's"
    if importlib.util.find_spec("kfac_jax") is None:
        return report(what, "kfac-jax is not installed", "at most 1")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with DEVICE:
        problems = [kfac_step.autoencoder() for _ in range(2)]
    ours = kfac_step.defaults(problems[0], inverse_update_period=kfac_step.PERIOD)
    seconds = median_seconds({"ours": ours, "theirs": kfac_step.kfac_jax(problems[1])}, 2 * kfac_step.PERIOD)
    return report_ratio(what, seconds["ours"] / seconds["theirs"], 1)


def _tokens(model: Any) -> dict[str, torch.Tensor]:
    tokens = torch.randint(model.config.vocab_size, (2, 8) if IS_TOY else (16, 1024), device=DEVICE)
    return {"input_ids": tokens, "labels": tokens}


def _images(model: Any) -> dict[str, torch.Tensor]:
    images = torch.randn((2, 3, 8, 8) if IS_TOY else (128, 3, 224, 224), device=DEVICE)
    return {"pixel_values": images, "labels": torch.randint(model.config.num_labels, (len(images),), device=DEVICE)}


def _training_step(model: Any, optimizer: Any, batch: dict[str, torch.Tensor]) -> Callable[[], None]:
    def step() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


if __name__ == "__main__":
    if IS_TOY:
        from tests import interpreter

        os.environ["TRITON_INTERPRET"] = "1"
        interpreter.quicken()
    with dispatch.triton_anywhere(IS_TOY):
        globals()[sys.argv[1]]()
