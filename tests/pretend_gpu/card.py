"""The card's state: which storages are on it, how full it is, and whether it still works."""

import os
import weakref

import torch

DEVICE = torch.device("cuda", 0)
TOTAL_BYTES = 2 << 30
_BLOCK_BYTES = 512


class Card:
    def __init__(self):
        self.allocated = self.peak = 0
        self.allowed = TOTAL_BYTES
        self.is_initialized = self.is_in_bad_fork = self.is_poisoned = False
        self.capture = None
        """The calls of the CUDA graph that is being captured."""
        os.register_at_fork(after_in_child=self._forked)

    def _forked(self):
        self.is_in_bad_fork = self.is_initialized

    def initialize(self):
        if self.is_in_bad_fork:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        self.is_initialized = True

    def use(self):
        """What any call into the driver goes through."""
        self.initialize()
        if self.is_poisoned:
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    def wait(self):
        """What any call that makes the host wait for the card goes through."""
        self.use()
        if self.capture is not None:
            raise torch.AcceleratorError(
                "CUDA error: operation not permitted when stream is capturing"
            )

    def take(self, storage):
        """Move a storage's bytes to the card, in name. A storage's object lives as long as they."""
        if holds(storage):
            return
        size = -(-storage.nbytes() // _BLOCK_BYTES) * _BLOCK_BYTES
        if self.allocated + size > self.allowed:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        storage.on_card = True
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(storage, self._free, size).atexit = False

    def _free(self, size):
        self.allocated -= size


CARD = Card()


def holds(storage):
    return getattr(storage, "on_card", False)


def storage_of(tensor):
    """Only with torch functions off, as they are inside the mode."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def is_on_card(tensor):
    return holds(storage_of(tensor))


def names_card(device):
    """Whether a `device` argument means the card. Any other GPU is an error."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index not in (None, 0):
        raise torch.AcceleratorError("CUDA error: invalid device ordinal")
    return device.type == "cuda"


def tensors_in(values):
    """In these values, and in the lists and tuples among them."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found
