"""Runs that are killed, signalled and spread over ranks end with the bits of one that was left alone."""

import os
import random
import signal
import socket
import subprocess
import sys
import time

import pytest
from safetensors import safe_open
from safetensors.torch import load_file

from tests.helpers import assert_same

pytestmark = pytest.mark.slow

STEPS = 60
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
SETTINGS = f"""meta-train estimator=es_single estimator.trunc_length=2 rule.hidden_size=4 episodes.max_length=6
    episodes.num_tasks=2
    repeats=2 steps={STEPS} checkpoint_every=2 evaluation.every=10 threads=1 progress=false""".split()
# Dies by SIGKILL, once, in the rank and at the call that the environment names.
SABOTEUR = """
import itertools, os, pathlib, signal, time
from torchlopt.experiments import cli, meta_train

owner, name = (os, "fsync") if os.environ["DIE_IN"] == "save" else (meta_train._Run, "advance")
original, calls, marker = getattr(owner, name), itertools.count(1), pathlib.Path(os.environ["MARKER"])

def sabotaged(argument):
    chosen = os.environ.get("RANK", "1") == "1" and not marker.exists()
    if next(calls) == int(os.environ["DIE_AT"]) and chosen:
        if name == "fsync":
            os.ftruncate(argument, 100)
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return original(argument)

setattr(owner, name, sabotaged)
try:
    cli.main()
except RuntimeError:
    # A survivor that is slow to fail, as under NCCL. Its agent then restarts it without counting that.
    time.sleep(float(os.environ.get("LINGER", 0)))
    raise
"""


def start(folder, launcher=("-m", "torchlopt.experiments"), settings=(), **environment):
    return subprocess.Popen(
        [sys.executable, *launcher, *SETTINGS, *settings, f"out={folder}"], env=os.environ | environment
    )


def saved_step(folder):
    if not (folder / "checkpoint.safetensors").exists():
        return 0
    with safe_open(folder / "checkpoint.safetensors", "pt") as file:
        return int(file.get_tensor("gradient_learner_state/outer_iteration"))


def wait_until(process, happened):
    deadline = time.monotonic() + 120
    while not happened():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.01)


def outcome(folder):
    return [load_file(folder / f"{name}.safetensors") for name in ("checkpoint", "weights", "best")]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    assert start(folder).wait(300) == 0
    return outcome(folder)


def test_sigkill_in_a_save_or_at_random_moments_costs_no_bit(tmp_path, undisturbed):
    folder, chance = tmp_path / "run", random.Random(0)
    # In the first run, the sixth file to be written is the second checkpoint.
    for attempt, write in enumerate([6, 2]):
        process = start(folder, ["-c", SABOTEUR], DIE_IN="save", DIE_AT=str(write), MARKER=str(tmp_path / str(attempt)))
        assert process.wait(300) == -signal.SIGKILL
        assert (saved_step(folder), len(list(folder.glob(".*.partial")))) == (2, 1)
    for _ in range(3):
        before = saved_step(folder)
        wait_until(process := start(folder), lambda before=before: saved_step(folder) > before)
        time.sleep(chance.uniform(0, 0.05))
        process.kill()
        process.wait()
    assert saved_step(folder) < STEPS
    assert start(folder).wait(300) == 0
    assert_same(outcome(folder), undisturbed)


def test_sigint_and_sigterm_save_before_they_stop(tmp_path, undisturbed):
    for number in (signal.SIGINT, signal.SIGTERM):
        # No periodic checkpoint falls in this run. Its first best weights show that the loop has begun.
        before, best = saved_step(tmp_path), tmp_path / "best.safetensors"
        best.unlink(missing_ok=True)
        wait_until(process := start(tmp_path, settings=["checkpoint_every=1000"]), best.exists)
        process.send_signal(number)
        assert process.wait(300) == 128 + number
        assert before < saved_step(tmp_path) < STEPS
    assert start(tmp_path).wait(300) == 0
    assert_same(outcome(tmp_path), undisturbed)


def test_two_ranks_equal_one_process_even_when_a_worker_is_killed(tmp_path, undisturbed):
    (tmp_path / "worker.py").write_text(SABOTEUR)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", str(tmp_path / "worker.py")]
    process = start(
        tmp_path / "run",
        torchrun,
        DIE_IN="step",
        DIE_AT="26",
        MARKER=str(tmp_path / "died"),
        GLOO_SOCKET_IFNAME=LOOPBACK,
    )
    assert process.wait(300) == 0
    assert (tmp_path / "died").exists()
    assert_same(outcome(tmp_path / "run"), undisturbed)


def test_two_nodes_restart_together_though_their_counts_of_restarts_differ(tmp_path, undisturbed):
    (tmp_path / "worker.py").write_text(SABOTEUR)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=2", "--rdzv-backend=c10d"]
    torchrun += [f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1", str(tmp_path / "worker.py")]
    sabotage = {"DIE_IN": "step", "DIE_AT": "26", "MARKER": str(tmp_path / "died"), "LINGER": "60"}
    agents = [start(tmp_path / "run", torchrun, **sabotage, GLOO_SOCKET_IFNAME=LOOPBACK) for _ in range(2)]
    try:
        assert [agent.wait(300) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert (tmp_path / "died").exists()
    assert_same(outcome(tmp_path / "run"), undisturbed)
