"""Runs the CUDA kernels' own source on the CPU, as `torch.ops.s4ext_emulated`."""

import ctypes
import functools
import json
import os
import re
import subprocess
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from tests import building

NAMESPACE = "s4ext_emulated"
SANITIZE_VARIABLE = "S4EXT_EMULATOR_SANITIZE"
BUILT_VARIABLE = "S4EXT_EMULATOR_LIBRARY"  # spares a child process the build
BUGS = ("illegal address", "wrong sums")
TYPE_NAMES = {torch.bfloat16: "Bf16", torch.float16: "Fp16"}  # as in the names of kernels

_ORDERS = ("forward", "reversed", "shuffled")
# When cp.async lands, and the order of blocks, warps and lanes. The first is the default.
SCHEDULES = [f"{copies}-{order}" for copies in ("late", "early") for order in reversed(_ORDERS)]


@dataclass(frozen=True)
class Card:
    """With one multiprocessor, even small calls take the kernels that large ones do on a GPU."""

    capability: int = 9
    multiprocessors: int = 1
    shared_limit: int = 227 * 1024


CARDS = {"sm_90": Card(), "sm_80": Card(8, 1, 163 * 1024), "sm_86": Card(8, 1, 99 * 1024)}


@dataclass(frozen=True)
class Launch:
    """What one kernel launch did. Wide accesses are 16 bytes; distinct bytes count sectors."""

    kernel: str
    blocks: int
    threads: int
    shared_bytes: int
    barriers: list[str]
    waits: list[str]
    conflicts: list[str]
    bank_conflicts: int = 0
    multiply_adds: int = 0
    wide_read_bytes: int = 0
    narrow_read_bytes: int = 0
    distinct_read_bytes: int = 0
    wide_written_bytes: int = 0
    narrow_written_bytes: int = 0


@dataclass(frozen=True)
class _Settings:
    schedule: str = SCHEDULES[0]
    card: Card = field(default_factory=Card)
    recording: bool = False
    faulty_site: str = ""


_settings = [_Settings()]
_devices: dict[Card, int] = {Card(): 0}


def build(sanitize=False):
    """Bring the library up to date and return its path."""
    name = "emulator-sanitized" if sanitize else "emulator"
    folder = building.build(Path(__file__).parent, name, f"-DS4EXT_SANITIZE={sanitize}")
    return folder / "emulated.so"


@functools.cache
def built():
    """The library that this process uses."""
    if os.environ.get(SANITIZE_VARIABLE) == "1":
        return build(sanitize=True)
    return Path(os.environ.get(BUILT_VARIABLE) or build())


@functools.cache
def _library():
    path = built()
    torch.ops.load_library(path)
    library = ctypes.CDLL(path)
    library.simt_take_records.restype = library.simt_run_broken.restype = ctypes.c_char_p
    return library


def load():
    """Build on first use, register the operators and return their namespace."""
    _library()
    return NAMESPACE


def _configure(settings):
    copies, order = settings.schedule.split("-")
    chosen = settings.card
    _library().simt_configure(
        _ORDERS.index(order),
        copies == "late",
        _devices.setdefault(chosen, len(_devices)),
        chosen.capability,
        chosen.multiprocessors,
        chosen.shared_limit,
        settings.recording,
        settings.faulty_site.encode(),
    )


@contextmanager
def _changed(**changes):
    _settings.append(replace(_settings[-1], **changes))
    try:
        _configure(_settings[-1])
        yield
    finally:
        _settings.pop()
        _configure(_settings[-1])


def schedule(name):
    """Run under one of SCHEDULES."""
    if name not in SCHEDULES:
        raise ValueError(f"{name!r} is not one of {SCHEDULES}")
    return _changed(schedule=name)


def card(chosen):
    """Make another device current. Each has its own shared-memory opt-ins."""
    return _changed(card=chosen)


def fault(site):
    """Leave out the barrier at "file:line", or let the wait there allow one more group."""
    return _changed(faulty_site=site)


@contextmanager
def recording():
    """Yield a list that holds, once the block ends, a Launch for each kernel it ran.

    Races in shared memory are errors while recording.
    """
    launches = []
    try:
        with _changed(recording=True):
            yield launches
    finally:
        lines = _library().simt_take_records().splitlines()
    for record in map(json.loads, lines):
        launches.append(Launch(**{**record, "kernel": kernel_names().get(record["kernel"], "")}))


def short_name(signature):
    """Reduce a demangled kernel to a name such as "gemm_kernel<Bf16,64,4>"; None for the rest."""
    plain = re.sub(r"s4ext::cuda::|\(anonymous namespace\)::|\w+Traits<|^void | ", "", signature)
    found = re.fullmatch(r"(\w+_kernel)(?:<([\w,]+)>+)?\(\w+Params\)", plain)
    return found and (f"{found[1]}<{found[2]}>" if found[2] else found[1])


@functools.cache
def kernel_names():
    """Every kernel in the library, by its offset."""
    table = subprocess.check_output(["nm", "-C", "--defined-only", _library()._name], text=True)
    symbols = (line.split(maxsplit=2) for line in table.splitlines())
    return {int(at, 16): name for at, _, symbol in symbols if (name := short_name(symbol))}


def launch_counts():
    """How often this process has launched each kernel."""
    count = _library().simt_count_launches
    return +Counter({name: count(ctypes.c_int64(at)) for at, name in kernel_names().items()})


def plant(kernel, bug):
    """Give one of BUGS to the kernels whose names start so, for the rest of the process."""
    places = [at for at, name in kernel_names().items() if name.startswith(kernel)]
    if not places:
        raise ValueError(f"no kernel's name starts with {kernel!r}")
    for at in places:
        _library().simt_plant(ctypes.c_int64(at), 1 + BUGS.index(bug))


def is_poisoned():
    """Whether a kernel has used an illegal address, after which no other is launched."""
    return bool(_library().simt_is_poisoned())


def run_broken(name, *, blocks=1, threads=64, shared_bytes=4096, opt_in=0):
    """Launch a kernel of broken_kernels.cpp on 64 floats, and return them."""
    data = torch.zeros(64)
    pointer = ctypes.c_void_p(data.data_ptr())
    sizes = ctypes.c_uint(blocks), threads, shared_bytes, opt_in
    if error := _library().simt_run_broken(name.encode(), pointer, *sizes):
        raise RuntimeError(error.decode())
    return data
