"""Keeps the probe's verdicts for a card, its driver and this build."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import json
import platform
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch
from filelock import FileLock

from s4ext.data.cache import cache_folder
from s4ext.evaluation.call_shapes import CallShape
from s4ext.evaluation.contenders import contenders_on
from s4ext.evaluation.probe import Verdict, probe
from s4ext.ops import library
from s4ext.writing import replacing

_LONGEST_WAIT_SECONDS = 900
BATCH_SLACK = 2
"""Work that could run in batches this much larger than was checked is not worth a new probe."""


def verdicts(
    batches: Mapping[CallShape, int], device: torch.device, dtype: torch.dtype, may_probe: bool
) -> Iterator[tuple[CallShape, Verdict]]:
    """One for each shape, at about this batch or a larger one. Those not yet kept are probed."""
    path = verdicts_path(device, dtype)
    kept = _read(path)
    with ExitStack() as stack:
        if may_probe and _missing(batches, kept):
            # Processes take turns, so that none is timed beside another, and all choose alike.
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(path.with_suffix(".lock"), _LONGEST_WAIT_SECONDS))
            kept = _read(path)
            stack.callback(_write, path, kept)
        missing = _missing(batches, kept)
        yield from ((shape, kept[str(shape)]) for shape in batches if shape not in missing)
        for shape, verdict in probe(missing, device, dtype) if missing and may_probe else ():
            kept[str(shape)] = verdict
            yield shape, verdict


def verdicts_path(device: torch.device, dtype: torch.dtype) -> Path:
    hardware: list[object]
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        hardware = [card.name, card.multi_processor_count, card.total_memory, driver_version()]
    else:
        hardware = [platform.node(), library.instruction_set(), torch.get_num_threads()]
    contenders = contenders_on(device, dtype)
    # Its file holds its version. Its distribution has had several names, and importing it is slow.
    spec = find_spec("triton") if "triton" in contenders else None
    triton = Path(spec.origin).read_bytes() if spec and spec.origin else None
    key = repr([hardware, str(dtype), contenders, torch.__version__, triton, _build_digest()])
    return cache_folder() / f"verdicts-{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


@functools.cache
def driver_version() -> str:
    """From NVML, which comes with the driver: PyTorch knows only its CUDA release."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return "unknown"
    version = ctypes.create_string_buffer(96)
    nvml.nvmlInit_v2()
    nvml.nvmlSystemGetDriverVersion(version, len(version))
    nvml.nvmlShutdown()
    return version.value.decode()


@functools.cache
def _build_digest() -> str:
    """Of the kernels, the operators around them, and the code that judges them."""
    sources = [*Path(library.__file__).parent.glob("*.py"), *Path(__file__).parent.glob("*.py")]
    digest = hashlib.sha256()
    for path in (library.PATH, *sorted(sources)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _missing(batches: Mapping[CallShape, int], kept: Mapping[str, Verdict]) -> dict[CallShape, int]:
    return {
        shape: batch
        for shape, batch in batches.items()
        if str(shape) not in kept or BATCH_SLACK * kept[str(shape)].batch < batch
    }


def _read(path: Path) -> dict[str, Verdict]:
    """A file that is missing or damaged costs only another probe."""
    try:
        return {name: Verdict(**fields) for name, fields in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _write(path: Path, kept: Mapping[str, Verdict]) -> None:
    with suppress(OSError), replacing(path) as unfinished:
        unfinished.write_text(json.dumps({name: asdict(kept[name]) for name in kept}, indent=1))
