"""Tying a sweep's processes to the command. It alone hears Ctrl-C, and they end when it does, even by SIGKILL."""

import functools
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import joblib
import psutil
from joblib.parallel import LokyBackend


def is_alive(process: psutil.Process) -> bool:
    """Unlike `is_running`, false for a dead process that its parent has not yet waited for."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@functools.cache
def end_with(pid: int) -> None:
    """Make this process ignore Ctrl-C, and exit as soon as the process `pid` is gone."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            while is_alive(process):
                time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def ignoring_ctrl_c() -> Iterator[None]:
    """Processes that start in here ignore it from birth, and so during their seconds of imports."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


class _TiedWorkers(LokyBackend):
    def configure(self, *arguments: Any, **options: Any) -> Any:
        count = super().configure(*arguments, **options | {"initializer": end_with, "initargs": (os.getpid(),)})
        with ignoring_ctrl_c():
            # The first job starts all workers.
            self.submit(int)
        return count


@contextmanager
def tied_joblib_workers() -> Iterator[None]:
    """Hydra's launcher asks for the backend "loky" by name, and passes it no initializer."""
    joblib.register_parallel_backend("loky", _TiedWorkers)
    try:
        yield
    finally:
        joblib.register_parallel_backend("loky", LokyBackend)
