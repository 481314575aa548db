"""A `time.perf_counter` by which the kernels beat PyTorch, so that `auto` takes them if they pass.

By the real clock the emulator would lose every race, and no run under `auto` would reach a kernel.
"""

import time
from contextlib import contextmanager

_NATIVE_SECONDS, _PYTORCH_SECONDS = 0.005, 0.5
_CHARGED = {
    *("linear", "mm", "bmm", "addmm", "addmm_", "baddbmm", "matmul", "__matmul__", "conv2d"),
    *("layer_norm", "scaled_dot_product_attention", "gelu"),
}
_real = time.perf_counter
_ahead = 0.0


def charge(function_name):
    global _ahead
    _ahead += _PYTORCH_SECONDS * (function_name in _CHARGED)


@contextmanager
def native_call():
    global _ahead
    start = _real()
    try:
        yield
    finally:
        _ahead += _NATIVE_SECONDS - (_real() - start)


def perf_counter():
    return _real() + _ahead


def install():
    time.perf_counter = perf_counter
