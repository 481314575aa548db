"""Runs `s4ext` in processes of its own, which fork from one that has done the imports."""

import multiprocessing
import os
import signal
import socket
import sys
from functools import partial
from pathlib import Path

import torch

from s4ext.cli import main
from s4ext.pipeline.preparation import Setup
from s4ext.pipeline.progress import Clock
from s4ext.pipeline.scores import StoredScorer
from s4ext.training.trainer import Trainer

PATIENCE_SECONDS = 240

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        __name__,
        "s4ext.pipeline.job",
        "s4ext.pipeline.shrink_job",
        "s4ext.pipeline.commands",
        "s4ext.report",
        "s4ext.training.batches",
        "timm",
        "torch._dynamo",
    ]
)


class Process:
    """Calls `prepare()` and then `work()`, in `folder`."""

    def __init__(self, work, folder, prepare=None, environment=()):
        Path(folder).mkdir(exist_ok=True)
        self._log = Path(f"{folder}.log")
        arguments = work, folder, self._log, prepare, dict(environment)
        self.process = _FORKS.Process(target=_enter, args=arguments)
        self.process.start()

    def wait(self):
        """The exit status, negative for a signal, and all that it printed."""
        self.process.join(PATIENCE_SECONDS)
        if self.process.is_alive():
            self.process.kill()
            raise TimeoutError(self._log.read_text())
        return self.process.exitcode, self._log.read_text()


def _enter(work, folder, log, prepare, environment):
    os.chdir(folder)
    os.environ.update(environment)
    torch.set_num_threads(1)
    # A shell has its background jobs ignore Ctrl-C, and the tests may be one.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (sys.__stdout__, sys.__stderr__):
        os.dup2(descriptor, stream.fileno())
    if prepare:
        prepare()
    work()


def run_command(job, *more):
    """The tiny run, into `out`."""
    arguments = ["run", job / "tiny.yaml", "--data", job / "data", "--out", "out", *more]
    return partial(main, list(map(str, arguments)))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_ranks(works, parent, prepare=None):
    """Each in a folder of its own, as on machines that share no disk. `prepare` is the last's."""
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(len(works)),
    }
    return [
        Process(
            work,
            parent / f"rank{rank}",
            prepare if rank == len(works) - 1 else None,
            shared | {"RANK": str(rank), "LOCAL_RANK": "0"},
        )
        for rank, work in enumerate(works)
    ]


def run_ranks(works, parent, prepare=None):
    return [process.wait() for process in start_ranks(works, parent, prepare)]


def signal_at_call(number, owner, name, call, when=lambda: True):
    """Send this process a signal just before that call of `owner.name`, counting from 1."""
    original, calls = getattr(owner, name), []

    def counted(*arguments, **keywords):
        if when():
            calls.append(None)
            if len(calls) == call:
                os.kill(os.getpid(), number)
        return original(*arguments, **keywords)

    setattr(owner, name, counted)


def signal_at_flush(number, call):
    signal_at_call(number, os, "fsync", call)


def signal_in_stage(number, stage, call):
    """Before a training step, an evaluator call or a read of the data in this stage."""
    clocks, begin = [], Clock.__init__
    Clock.__init__ = lambda self: clocks.append(self) or begin(self)
    owner, name = {
        "load_data": (Setup, "load"),
        "train_supernets": (Trainer, "_step"),
        "retrain": (Trainer, "_step"),
    }.get(stage, (StoredScorer, "_measure"))
    signal_at_call(number, owner, name, call, lambda: clocks[-1].current == stage)
