"""What scoring does when the device runs out of memory."""

from __future__ import annotations

import gc
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from s4ext.errors import S4Error, S4Warning

T = TypeVar("T")

# Only a GPU's allocator raises `torch.OutOfMemoryError`. Inside our operators the stable ABI drops
# even that type, and before torch 2.13 the text too: all that is left is the call that failed.
_FAILED_ALLOCATIONS = ("DefaultCPUAllocator", '"aten::new_empty"')


def is_out_of_memory(error: Exception) -> bool:
    named = any(sign in str(error) for sign in _FAILED_ALLOCATIONS)
    return isinstance(error, torch.OutOfMemoryError) or (named and isinstance(error, RuntimeError))


@contextmanager
def explaining_lack_of_memory(device: torch.device) -> Iterator[None]:
    """For what no smaller batch can cure."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise S4Error(
            f"{device} has too little memory to score even one image at a time: free some, lower "
            "the space's largest choices, or ask for fewer results in one call"
        ) from error


class BatchCeiling:
    """Halves a batch until it fits, and keeps later ones to that size."""

    def __init__(self) -> None:
        self._most, self._has_warned = sys.maxsize, False

    def run(self, work: Callable[[int], T], wanted: int, device: torch.device) -> T:
        """`work(batch)` starts afresh at each try, so a failed one must leave no result behind."""
        batch = first = min(wanted, self._most)
        while True:
            try:
                result = work(batch)
                break
            except RuntimeError as error:
                if batch == 1 or not is_out_of_memory(error):
                    raise
            # Only here, past the handler, has the traceback let go of the failed try's tensors.
            gc.collect()
            self._warn_once(device, batch)
            batch //= 2
        if batch < first:
            self._most = batch
        return result

    def _warn_once(self, device: torch.device, batch: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{device} ran out of memory while scoring {batch:,} images at once, so scoring "
                "goes on in smaller batches, which may be slower: see what else is using it",
                S4Warning,
                stacklevel=2,
            )
