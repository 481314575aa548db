"""CUDA's autocast for tensors on the card, by way of the CPU's."""

from contextlib import contextmanager

import torch

# CUDA's autocast runs these in float32, and the CPU's leaves them in the type that they get.
_IN_FLOAT32 = {
    *("layer_norm", "group_norm", "softmax", "log_softmax", "softplus", "normalize", "norm"),
    *("sum", "cumsum", "prod", "cumprod", "logsumexp", "exp", "expm1", "log", "log1p", "log2"),
    *("pow", "__pow__", "reciprocal", "rsqrt", "interpolate"),
}


def _widened(value):
    is_half = isinstance(value, torch.Tensor) and value.dtype in (torch.bfloat16, torch.float16)
    return value.float() if is_half else value


def cast(name, arguments, keywords):
    if name not in _IN_FLOAT32 or not torch.is_autocast_enabled("cuda"):
        return arguments, keywords
    return tuple(map(_widened, arguments)), {key: _widened(v) for key, v in keywords.items()}


def _state(device):
    return torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)


def _set_for_cpu(enabled, dtype):
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", dtype)


@contextmanager
def as_on_cuda():
    """So `autocast("cpu")` does nothing to the card's tensors, nor "cuda" to the host's."""
    own = _state("cpu")
    _set_for_cpu(*_state("cuda"))
    try:
        yield
    finally:
        _set_for_cpu(*own)
