"""Devices and types: their names, and what a device has free."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from s4ext.errors import S4Error

_DTYPES = {
    "auto": None,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "int8": torch.int8,
}
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CPU_INFO = Path("/proc/cpuinfo")


def named_dtype(name: str) -> torch.dtype | None:
    """None leaves the choice to the device."""
    if name not in _DTYPES:
        raise S4Error(f"dtype is one of {', '.join(_DTYPES)}, not {name!r}")
    return _DTYPES[name]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::([0-9]+))?", name)):
        raise S4Error(f"device is auto, cpu, cuda or cuda:N, not {name!r}")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        fix = f"use cuda:0 to cuda:{count - 1}" if count else "use --device cpu"
        raise S4Error(f"there is no device {name}, since PyTorch sees {count} GPUs: {fix}")
    return torch.device("cuda", index)


def machine_of(device: str) -> str:
    """Names the hardware behind a device here. Machines of one name count as one."""
    text = _CPU_INFO.read_text() if _CPU_INFO.exists() else ""
    named = re.search(r"^(?:model name|CPU part)\s*: (.+)$", text, re.MULTILINE)
    processor = named[1].strip() if named else platform.processor() or platform.machine()
    host = f"{processor} ({os.cpu_count()} CPUs)"
    if device == "cpu":
        return host
    return f"{torch.cuda.get_device_name(named_device(device))} and {host}"


def total_bytes(device: torch.device) -> int:
    """The most memory that this process could have there."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_container_limits()])


def _container_limits() -> Iterator[int]:
    """Those of this process's control group and of all above it, under cgroup v1 or v2."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        # A container may see its own group at the root, and not under the path that is listed.
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError):
                if (limit := (_GROUPS / controllers / folder / name).read_text().strip()) != "max":
                    yield int(limit)


def free_gpu_bytes(device: torch.device) -> int:
    """With what PyTorch holds but does not use, which after training is most of the card."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
