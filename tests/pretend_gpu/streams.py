"""Streams, events and graphs. Work is done as it is issued, so there is nothing to order."""

import time
from contextlib import contextmanager

import torch

from tests.pretend_gpu.card import CARD, DEVICE, storage_of, tensors_in


class Event:
    def __init__(self, *_, **__):
        self._time = None

    def record(self, stream=None):
        CARD.use()
        self._time = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)

    def synchronize(self):
        CARD.wait()

    def wait(self, stream=None):
        CARD.use()


class Stream:
    device, cuda_stream = DEVICE, 0

    def __init__(self, *_, **__):
        pass

    def synchronize(self):
        CARD.wait()

    def is_capturing(self):
        return CARD.capture is not None

    def wait_stream(self, other):
        CARD.use()

    wait_event = wait_stream


class Graph:
    """Replays the captured calls on the very tensors that they had, as a CUDA graph does."""

    def __init__(self):
        self.calls = []

    def replay(self):
        with torch.inference_mode():
            for function, arguments, keywords, result in self.calls:
                again = function(*arguments, **keywords)
                for kept, new in zip(tensors_in([result]), tensors_in([again]), strict=True):
                    if kept.data_ptr() != new.data_ptr():
                        kept.copy_(new)

    def pool(self):
        return None


@contextmanager
def capturing(graph, *_, **__):
    CARD.wait()
    CARD.capture = graph.calls
    try:
        yield
    finally:
        CARD.capture = None
    # A capture computes nothing, so what it made must not be read before a replay.
    with torch._C.DisableTorchFunction(), torch.inference_mode():
        for _, arguments, keywords, result in graph.calls:
            given = [storage_of(each) for each in tensors_in([*arguments, *keywords.values()])]
            for tensor in tensors_in([result]):
                if all(storage_of(tensor) is not storage for storage in given):
                    storage_of(tensor).fill_(0xFF)
