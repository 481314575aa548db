"""Follows every torch function, to know which tensors are on the card and to act as CUDA would.

Inside a function, and so in the backward pass, the mode is off and all is host memory.
"""

import threading
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from tests.pretend_gpu import autocast, clock, generators, kernels, refusals
from tests.pretend_gpu.card import (
    CARD,
    DEVICE,
    holds,
    is_on_card,
    names_card,
    storage_of,
    tensors_in,
)

_ANSWERS = {"get device": DEVICE, "get is_cuda": True, "get is_cpu": False, "get_device": 0}
# These ask the driver nothing, and so work even after a fault.
_UNTOUCHED = {
    *("device", "_parse_to", "_has_compatible_shallow_copy_type", "set data", "__hash__"),
    *("size", "dim", "stride", "numel", "__len__", "element_size", "storage_offset", "data_ptr"),
    *("is_contiguous", "is_floating_point", "is_complex", "untyped_storage", "result_type"),
}
_TENSOR_PROPERTIES = {"get grad", "get data", "get T", "get mT"}
# The other tensors of these give only a shape, or values to copy, from either side.
_BY_FIRST_TENSOR = {"copy_", "_foreach_copy_", "expand_as", "view_as", "reshape_as", "new_tensor"}
_WAITS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "equal"}
_MOVES = {"to", "cuda", "cpu", "type_as", "as_tensor", "asarray", "tensor"}


def _name(function):
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return f"{name.strip('_')} {getattr(function.__self__, '__name__', '')}"
    return name.partition(".")[0]


def _is_ours(function):
    packet = getattr(function, "overloadpacket", function)
    return getattr(packet, "_qualified_op_name", "").startswith("s4ext::")


def _placed(result):
    for tensor in tensors_in([result]):
        if tensor.is_cpu:
            CARD.take(storage_of(tensor))
    return result


def _brought(tensor, to_card, is_new=False):
    """The tensor on that side, in memory of its own unless it is there already."""
    if not tensor.is_cpu or is_on_card(tensor) == to_card:
        return tensor
    tensor = tensor if is_new else tensor.clone()
    return _placed(tensor) if to_card else tensor


def _move(function, name, arguments, keywords):
    """A function that may copy between the host and the card."""
    source, *rest = arguments or [keywords.pop("data", None)]
    from_card = isinstance(source, Tensor) and is_on_card(source)
    wanted = keywords.get("device")
    if name in ("cuda", "cpu"):
        wanted = next(iter(rest), wanted) or name
        function, rest, keywords = Tensor.to, [], {}
    elif name in ("to", "type_as") and rest and not isinstance(rest[0], torch.dtype | None):
        wanted = rest[0]
        if isinstance(wanted, Tensor):
            wanted = DEVICE if is_on_card(wanted) else wanted.device
        elif names_card(wanted):
            rest[0] = "cpu"
    to_card = from_card if wanted is None else names_card(wanted)
    if to_card and keywords.get("device") is not None:
        keywords["device"] = "cpu"
    if from_card != to_card:
        CARD.wait()
    elif to_card:
        CARD.use()
    result = function(source, *rest, **keywords)
    is_new = isinstance(source, Tensor) and storage_of(result) is not storage_of(source)
    return _brought(result, to_card, is_new)


def _pinned(tensor):
    CARD.use()
    storage_of(tensor).pinned = True
    return tensor


def _on_card(function, name, arguments, keywords, tensors):
    (CARD.wait if name in _WAITS else CARD.use)()
    if name in ("numpy", "__array__"):
        if not keywords.get("force"):
            raise TypeError(
                "can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy the "
                "tensor to host memory first."
            )
        return function(arguments[0].clone(), force=True)
    if name == "pin_memory" or keywords.get("pin_memory"):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    clock.charge(name)
    arguments, keywords = autocast.cast(name, arguments, keywords)
    if tensors:
        refusals.check_types(name, tensors_in([*arguments, *keywords.values()]), keywords)
    draws = generators.may_draw(name) and not generators.given_in(arguments, keywords)
    with autocast.as_on_cuda(), generators.drawing_from_default() if draws else nullcontext():
        result = function(*arguments, **keywords)
    given_on_host = [storage_of(tensor) for tensor in tensors if not is_on_card(tensor)]
    _placed([t for t in tensors_in([result]) if all(storage_of(t) is not s for s in given_on_host)])
    return result


class _Mode(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = _name(function), keywords or {}
        if name in _ANSWERS and is_on_card(arguments[0]):
            return _ANSWERS[name]
        if name in _UNTOUCHED or (name.startswith("get ") and name not in _TENSOR_PROPERTIES):
            return function(*arguments, **keywords)
        if CARD.capture is None:
            return self.call(function, name, arguments, dict(keywords))
        result = self.call(function, name, arguments, dict(keywords))
        if any(map(is_on_card, tensors_in([result, *arguments]))):
            CARD.capture.append((function, arguments, keywords, result))
        return result

    def call(self, function, name, arguments, keywords):
        if _device.CURRENT_DEVICE and function in _device._device_constructors():
            keywords["device"] = keywords.get("device") or _device.CURRENT_DEVICE
        if name in _MOVES:
            return _move(function, name, arguments, keywords)
        tensors = tensors_in([*arguments, *keywords.values()])
        on_host = [tensor for tensor in tensors if not is_on_card(tensor)]
        on_card = len(on_host) < len(tensors)
        if _is_ours(function):
            return self.call_ours(function, name, arguments, keywords, on_card)
        if name == "grad":
            found = function(*arguments, **keywords)
            pairs = zip(found, tensors_in([arguments[1]]), strict=True)
            return tuple(
                each if each is None else _brought(each, is_on_card(x)) for each, x in pairs
            )
        if on_card and on_host and name not in _BY_FIRST_TENSOR:
            refusals.check_devices(name, arguments, keywords, on_host)
        if on_card and (name in _BY_FIRST_TENSOR or name in ("__getitem__", "__setitem__")):
            CARD.use()
            on_card = is_on_card(tensors[0])
        if keywords.get("device") is not None:
            on_card = names_card(keywords["device"])
            keywords["device"] = "cpu" if on_card else keywords["device"]
        generators.check_device(generators.given_in(arguments, keywords), on_card)
        if on_card:
            return _on_card(function, name, arguments, keywords, tensors)
        if name == "is_pinned":
            return hasattr(storage_of(arguments[0]), "pinned")
        if name == "pin_memory":
            return _pinned(arguments[0].clone())
        if keywords.pop("pin_memory", False):
            return _pinned(function(*arguments, **keywords))
        return function(*arguments, **keywords)

    def call_ours(self, function, name, arguments, keywords, on_card):
        if name == "built_with_cuda":
            return True
        if not on_card:
            return function(*arguments, **keywords)
        CARD.use()
        if kernels.is_native(name):
            return _placed(kernels.launch(name, arguments, keywords))
        overload = getattr(function, "default", function)
        if not overload.has_kernel_for_dispatch_key("CUDA"):
            raise NotImplementedError(f"Could not run '{overload}' with the 'CUDA' backend")
        # It is written in Python, and the native calls that it makes must come here too.
        with self:
            return torch._C._dispatch_call_boxed(overload._handle, *arguments, **keywords)


def _by_device_and_type(group):
    """Optimisers sort their tensors with this, which is C++ and sees only the host."""

    def regroup(lists, with_indices=False):
        found = group(lists, with_indices)
        if len({tensor.device for tensor in lists[0]}) > 1:
            raise NotImplementedError("the pretend GPU cannot sort a list of several devices")
        return {(lists[0][0].device, dtype): value for (_, dtype), value in found.items()}

    return regroup


def _restored(storage, location):
    if not location.startswith("cuda"):
        return None
    CARD.take(storage)
    return storage


def install():
    torch._C._push_on_torch_function_stack(_Mode())
    begin = threading.Thread._bootstrap_inner

    def begin_in_mode(thread):
        with _Mode():
            begin(thread)

    threading.Thread._bootstrap_inner = begin_in_mode
    group = torch._C._group_tensors_by_device_and_dtype
    torch._C._group_tensors_by_device_and_dtype = _by_device_and_type(group)
    torch.serialization.register_package(0, lambda s: str(DEVICE) if holds(s) else None, _restored)
