"""The processes of one job, as torchrun starts them. A job of one process needs no launcher."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from s4ext.devices import named_device
from s4ext.errors import S4Error

T = TypeVar("T")

TIMEOUT_SECONDS = 1800  # Also the default of --rank-timeout.


@dataclass(frozen=True)
class Ranks:
    """Every rank must call `gathered`, `together`, `from_first` and `leave` in one order."""

    index: int = 0
    count: int = 1
    local_index: int = 0
    """Among the ranks on this machine."""
    timeout: timedelta = timedelta(seconds=TIMEOUT_SECONDS)

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def share(self, items: int) -> slice:
        """This rank's part of so many items. In rank order, the parts hold each item once."""
        return slice(items * self.index // self.count, items * (self.index + 1) // self.count)

    def device(self, name: str) -> torch.device:
        """Each rank takes the GPU of its own number."""
        if self.count > 1 and name.startswith("cuda:"):
            raise S4Error(
                f"every rank would use {name}: set device to cuda, and choose the GPUs with "
                "CUDA_VISIBLE_DEVICES"
            )
        device = named_device(name)
        if self.count == 1 or device.type == "cpu":
            return device
        if self.local_index >= (gpus := torch.cuda.device_count()):
            raise S4Error(f"each rank needs a GPU, and PyTorch sees {gpus}: lower --nproc-per-node")
        torch.cuda.set_device(self.local_index)
        # torchrun leaves a rank one thread, too few to decode and augment images for a GPU.
        if torch.get_num_threads() == 1:
            torch.set_num_threads(max(len(os.sched_getaffinity(0)) // local_ranks(), 1))
        return torch.device("cuda", self.local_index)

    def gathered(self, value: T) -> list[T]:
        """Each rank's value, in rank order."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """If any rank fails inside, all raise its error. Inside, none may wait for another."""
        failure = None
        try:
            yield
        except (S4Error, OSError) as error:
            if self.count == 1:
                raise
            failure = isinstance(error, S4Error), str(error)
        failures = self.gathered(failure)
        for index, found in enumerate(failures):
            if found:
                is_mistake, message = found
                origin = "" if index == 0 else f"on rank {index}, "
                shared = (S4Error if is_mistake else OSError)(origin + message)
                shared.add_note(_ON_EVERY_RANK)
                raise shared

    def from_first(self, compute: Callable[[], T]) -> T:
        """Only the first rank computes it, and the others get a copy."""
        box: list[Any] = [None]
        with self.together():
            if self.is_first:
                box[0] = compute()
        own = box[0]
        if self.count > 1:
            dist.broadcast_object_list(box, src=0)
        return own if self.is_first else box[0]

    def group_for(self, device: torch.device) -> dist.ProcessGroup | None:
        """The group that averages gradients on this device. None is the default one, on gloo."""
        if device.type == "cuda" and self not in _gpu_groups:
            _gpu_groups[self] = dist.new_group(backend="nccl", timeout=self.timeout)
        return _gpu_groups[self] if device.type == "cuda" else None

    def leave(self) -> None:
        """Wait for the others, and disconnect.

        A thread of gloo's that frees a tensor while Python exits aborts the process. Those threads
        end only with the last reference to their group, so nothing else may still hold one.
        """
        self.gathered(None)
        _gpu_groups.clear()
        gc.collect()
        dist.destroy_process_group()


ALONE = Ranks()

_LAUNCH_VARIABLES = ("RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
# Gloo raises plain RuntimeErrors. They name its source files, except that when one operation times
# out, the others that are waiting fail with the second text.
_GLOO_SIGNS = ("gloo", "Application timeout caused pair closure")
_ON_EVERY_RANK = "Every rank raises this."
_gpu_groups: dict[Ranks, Any] = {}


def launched_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def local_ranks() -> int:
    """Those on this machine, which share its cores and its disk."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def is_on_every_rank(error: BaseException) -> bool:
    return _ON_EVERY_RANK in getattr(error, "__notes__", ())


@contextmanager
def joined(timeout_seconds: float = TIMEOUT_SECONDS) -> Iterator[Ranks]:
    """Connect to the job's other processes. None waits longer than the timeout for another."""
    if launched_ranks() == 1:
        yield ALONE
        return
    if missing := [name for name in _LAUNCH_VARIABLES if name not in os.environ]:
        raise S4Error(
            f"WORLD_SIZE asks for {launched_ranks()} processes, but {missing[0]} is not set: start "
            "them with torchrun, or unset WORLD_SIZE"
        )
    if dist.is_initialized():
        raise S4Error("s4ext makes its own process group: destroy yours before this call")
    # Training imports it, and its default arguments would then hold the group for good.
    import torch.distributed.nn  # noqa: F401

    timeout = timedelta(seconds=timeout_seconds)
    try:
        dist.init_process_group("gloo", timeout=timeout)
        local_index = int(os.environ["LOCAL_RANK"])
        ranks = Ranks(dist.get_rank(), dist.get_world_size(), local_index, timeout)
        yield ranks
        ranks.leave()
    except RuntimeError as error:
        is_gloo = any(sign in str(error) for sign in _GLOO_SIGNS)
        if not (is_gloo or isinstance(error, dist.DistError)):
            raise
        raise OSError(
            f"another rank has ended, or gave no answer for {timeout_seconds:g} s: the same "
            f"command resumes the run. PyTorch said: {str(error).splitlines()[0]}"
        ) from None
    finally:
        _gpu_groups.clear()
