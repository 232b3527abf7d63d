"""The processes of a run: joining torchrun's group, and stopping together on a signal."""

import os
import signal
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
    store = dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=world_size)
    try:
        yield rank == 0
    finally:
        dist.destroy_process_group()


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
