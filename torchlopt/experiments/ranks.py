"""The processes of a run: joining torchrun's group, and stopping together on a signal."""

import os
import signal
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist


@contextmanager
def process_group(device: torch.device) -> Iterator[bool]:
    """Join the other ranks, if torchrun started any. Gives whether this process writes the run's files."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield True
        return
    store, rank, world_size = next(dist.rendezvous("env://"))
    # torchrun keeps its store across restarts, where gloo would find the dead workers' addresses.
    store = dist.PrefixStore(agree_on_attempt(store, rank, world_size), store)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=world_size)
    try:
        yield rank == 0
    finally:
        dist.destroy_process_group()


def agree_on_attempt(store: dist.Store, rank: int, world_size: int) -> str:
    """A name that the living ranks share, and that no earlier set of workers had.

    TORCHELASTIC_RESTART_COUNT will not do: each node counts for itself, and not the restarts that another node causes.
    Any fixed key may hold a dead worker's value. So each rank posts a fresh name, and rank 0 answers under that.
    """
    own = uuid.uuid4().hex
    if rank:
        store.set(f"torchlopt/asks/{rank}", own)
        attempt = store.get(f"torchlopt/answer/{own}").decode()
        store.add(f"torchlopt/joined/{attempt}", 1)
        return attempt
    timeout = store.timeout  # type: ignore[attr-defined]
    deadline, answered = time.monotonic() + timeout.total_seconds(), set[bytes]()
    while store.add(f"torchlopt/joined/{own}", 0) < world_size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Not all {world_size} ranks joined within {timeout}. Read the other nodes' logs.")
        for asker in {store.get(f"torchlopt/asks/{other}") for other in range(1, world_size)} - answered:
            store.set(f"torchlopt/answer/{asker.decode()}", own)
            answered.add(asker)
        time.sleep(0.02)
    return own


def check_same_on_all_ranks(name: str, value: str) -> None:
    """Refuse a setting in which the ranks differ."""
    if dist.is_initialized():
        values: list[str | None] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        if len(set(values)) > 1:
            raise ValueError(f"The ranks differ in {name}: {values}. Give all the same.")


@contextmanager
def deferred_signals(device: torch.device) -> Iterator[Callable[[], int]]:
    """Hold back the first SIGINT or SIGTERM. Gives a function for the signal that any rank has had, or 0."""
    received = [0]

    def note(number: int, _: object) -> None:
        received[0] = number
        if not dist.is_initialized():
            # A second one acts at once. Not so under torchrun, which repeats the terminal's to its workers.
            signal.signal(number, previous[number])

    def any_received() -> int:
        if not dist.is_initialized():
            return received[0]
        number = torch.tensor(received[0], device=device)
        dist.all_reduce(number, dist.ReduceOp.MAX)
        return int(number)

    previous = {int(number): signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield any_received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
