"""What PyTorch refuses on a GPU and would let through on host memory."""

import torch

from tests.pretend_gpu.card import is_on_card, tensors_in

_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
# Elementwise operators read a host tensor with no dimensions as a number. These do not.
_NO_HOST_SCALARS = {"stack", "cat", "concat", "hstack", "vstack", "equal", "set grad", "backward"}
_NO_HOST_SCALARS |= {"_fused_adam_", "_fused_adamw_", "index_select", "gather", "take"}
_IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "and", "or", "xor")}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "matmul", "__matmul__", "linear", "conv2d"}
_FLOATS_ONLY = _PRODUCTS | {"grid_sample"}


def _mixed(name):
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"cuda:0 and cpu! (in {name})"
    )


def _check_indexing(name, tensor, index, value=None, *_):
    # A whole number in a tensor is read as that number, wherever it is.
    indices = [each for each in tensors_in([index]) if each.dim() or each.dtype == torch.bool]
    if not is_on_card(tensor) and any(map(is_on_card, indices)):
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
        )
    # Assigning to plain slices is a copy, which may cross.
    parts = index if isinstance(index, tuple) else (index,)
    scatters = indices or any(isinstance(part, list) or hasattr(part, "flat") for part in parts)
    has_values = isinstance(value, torch.Tensor) and value.dim()
    if scatters and has_values and is_on_card(value) != is_on_card(tensor):
        raise _mixed(name)


def check_devices(name, arguments, keywords, on_host):
    """For a call with a tensor on the card, and these on the host."""
    if name in _INDEXING:
        return _check_indexing(name, *arguments)
    written = tensors_in([keywords.get("out")])
    if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
        written += tensors_in(arguments[:1])
    takes_scalars = name not in _NO_HOST_SCALARS
    if any(each.dim() or not takes_scalars for each in on_host) or not all(
        map(is_on_card, written)
    ):
        raise _mixed(name)


def check_types(name, tensors, keywords):
    """The CPU has kernels for these, and CUDA has none."""
    dtype = tensors[0].dtype
    resamples = name == "interpolate" and not keywords.get("mode", "nearest").startswith("nearest")
    if (name in _FLOATS_ONLY or resamples) and not (dtype.is_floating_point or dtype.is_complex):
        raise NotImplementedError(f'"{name}_cuda" not implemented for {dtype}')
    if name == "layer_norm" and len({tensor.dtype for tensor in tensors}) > 1:
        raise RuntimeError(f"expected scalar type {dtype} in layer_norm's weight and bias")
