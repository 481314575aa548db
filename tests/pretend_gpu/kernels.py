"""Sends the native operators of the card's tensors to the emulator."""

import functools
import json
import os
import threading

import torch

from tests import emulator
from tests.pretend_gpu import clock
from tests.pretend_gpu.card import CARD, is_on_card, tensors_in

# The number of leading arguments that an operator reads on the host.
_HOST_ARGUMENTS = {"run_program": 2}
_ONE_AT_A_TIME = threading.Lock()
_settings = {}


def configure(log, bugs):
    _settings.update(log=log, bugs=bugs)


@functools.cache
def _emulated():
    """Loaded on first use, since many processes launch nothing."""
    operators = getattr(torch.ops, emulator.load())
    for kernel, bug in _settings["bugs"].items():
        emulator.plant(kernel, bug)
    return operators


def is_native(name):
    return hasattr(_emulated(), name)


def launch(name, arguments, keywords):
    first = _HOST_ARGUMENTS.get(name, 0)
    for_host, for_card = tensors_in(arguments[:first]), [*arguments[first:], *keywords.values()]
    if any(map(is_on_card, for_host)) or not all(map(is_on_card, tensors_in(for_card))):
        # The bindings raise this, but to them every tensor here is on the host.
        raise ValueError(f"{name} got a tensor on cpu where it needs one on cuda:0, or the reverse")
    with _ONE_AT_A_TIME, clock.native_call():
        before = emulator.launch_counts() if _settings["log"] else None
        try:
            return getattr(_emulated(), name)(*arguments, **keywords)
        finally:
            CARD.is_poisoned = emulator.is_poisoned()
            if _settings["log"]:
                launched = emulator.launch_counts() - before
                record = {"process": os.getpid(), "operator": name, "kernels": launched}
                with open(_settings["log"], "a") as log:
                    log.write(json.dumps(record) + "\n")
