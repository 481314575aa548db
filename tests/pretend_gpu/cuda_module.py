"""Replaces what `torch.cuda` and `torch.accelerator` ask of the driver."""

import os
import sys
import uuid
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from tests import emulator
from tests.pretend_gpu import generators, streams
from tests.pretend_gpu.card import CARD, TOTAL_BYTES, names_card

_EMULATED = emulator.Card()
_PROPERTIES = SimpleNamespace(
    name="Pretend GPU (its times mean nothing)",
    major=_EMULATED.capability,
    minor=0,
    multi_processor_count=_EMULATED.multiprocessors,
    shared_memory_per_block_optin=_EMULATED.shared_limit,
    total_memory=TOTAL_BYTES,
    L2_cache_size=1 << 20,
    uuid=uuid.UUID(int=0),
)
_STREAM = streams.Stream()


def _of_card(answer):
    """A function of a device, which has to be the card."""

    def query(device=None):
        if device is not None and not names_card(device):
            raise ValueError(f"Expected a cuda device, but got: {device}")
        CARD.initialize()
        return answer()

    return query


def _memory_info():
    CARD.use()
    return TOTAL_BYTES - CARD.allocated, TOTAL_BYTES


def _set_fraction(fraction, device=None):
    CARD.allowed = int(fraction * TOTAL_BYTES)


class _Current(nullcontext):
    """`torch.cuda.device`, which others test for with `isinstance`."""

    def __init__(self, device):
        super().__init__()
        _of_card(int)(None if device == -1 else device)


_SHARED = {
    "is_available": lambda: True,
    "device_count": lambda: 1,
    "synchronize": _of_card(CARD.wait),
    "current_stream": _of_card(lambda: _STREAM),
    "empty_cache": lambda: CARD.use() if CARD.is_initialized else None,
    "memory_allocated": _of_card(lambda: CARD.allocated),
    "memory_reserved": _of_card(lambda: CARD.allocated),
    "max_memory_allocated": _of_card(lambda: CARD.peak),
    "reset_peak_memory_stats": _of_card(lambda: setattr(CARD, "peak", CARD.allocated)),
}
_ACCELERATOR = _SHARED | {
    "current_accelerator": lambda check_available=False: torch.device("cuda"),
    "current_device_index": _of_card(int),
    "set_device_index": _of_card(lambda: None),
}
_CUDA = _SHARED | {
    "init": CARD.initialize,
    "is_initialized": lambda: CARD.is_initialized,
    "current_device": _of_card(int),
    "set_device": _of_card(lambda: None),
    "device": _Current,
    "get_device_properties": _of_card(lambda: _PROPERTIES),
    "get_device_name": _of_card(lambda: _PROPERTIES.name),
    "get_device_capability": _of_card(lambda: (_PROPERTIES.major, _PROPERTIES.minor)),
    "is_bf16_supported": lambda including_emulation=True: True,
    "mem_get_info": _of_card(_memory_info),
    "set_per_process_memory_fraction": _set_fraction,
    "default_generators": (generators.DEFAULT,),
    "manual_seed": generators.DEFAULT.manual_seed,
    "manual_seed_all": generators.DEFAULT.manual_seed,
    "initial_seed": generators.DEFAULT.initial_seed,
    "get_rng_state": _of_card(generators.DEFAULT.get_state),
    "set_rng_state": lambda state, device=None: generators.DEFAULT.set_state(state),
    "Stream": streams.Stream,
    "Event": streams.Event,
    "stream": nullcontext,
    "default_stream": _of_card(lambda: _STREAM),
    "is_current_stream_capturing": _STREAM.is_capturing,
    "CUDAGraph": streams.Graph,
    "graph": streams.capturing,
    "graph_pool_handle": lambda: None,
}


def _uncompiled(function=None, **_):
    """Inductor would write code for a real card."""
    return _uncompiled if function is None else function


def install():
    vars(torch.cuda).update(_CUDA)
    vars(torch.accelerator).update(_ACCELERATOR)
    torch.Generator = generators.Generator
    torch.compile = _uncompiled
    if os.environ.get("TRITON_INTERPRET") != "1":
        sys.modules["triton"] = None  # Importing it now fails, as where it is not installed.
