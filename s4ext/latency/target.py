"""What an exported model is timed on."""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from s4ext.devices import named_device
from s4ext.errors import S4Error, did_you_mean
from s4ext.export.onnx_file import INSTALL_ONNX, has_onnx, onnx_runtime
from s4ext.space.values import checked_integer, shown

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}

_RUNTIMES = ("pytorch", "onnxruntime")
_OTHER_NAMES = {"torch": "pytorch", "pt2": "pytorch", "onnx": "onnxruntime", "ort": "onnxruntime"}
_DTYPES = {"fp32": "fp32", "float32": "fp32", "int8": "int8"}
_MOST = 1 << 16


@dataclass(frozen=True)
class Target:
    """How an exported model is run.

    Args:
        runtime: "pytorch" for the `torch.export` program, or "onnxruntime".
        device: "cpu", "cuda" or "cuda:N".
        batch_size: the images in a call. A latency is the time of one call.
        threads: the CPU threads of a call. The default is PyTorch's number.
        dtype: "fp32", or "int8" for the quantised export, which ONNX Runtime runs on the CPU.

    Raises:
        S4Error: if one of these is wrong. The device need not be on this machine.
    """

    runtime: str = "pytorch"
    device: str = "cpu"
    batch_size: int = 1
    threads: int | None = None
    dtype: str = "fp32"

    def __post_init__(self) -> None:
        name = str(self.runtime).lower()
        if (name := _OTHER_NAMES.get(name, name)) not in _RUNTIMES:
            raise S4Error(
                f"there is no runtime {shown(self.runtime)}: {did_you_mean(name, _RUNTIMES)}"
            )
        if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", str(self.device)):
            raise S4Error(f"a target's device is cpu, cuda or cuda:N, not {shown(self.device)}")
        if (dtype := _DTYPES.get(str(self.dtype).lower().removeprefix("torch."))) is None:
            raise S4Error(f"a target's dtype is fp32 or int8, not {shown(self.dtype)}")
        if dtype == "int8" and (name, str(self.device)) != ("onnxruntime", "cpu"):
            raise S4Error(
                f"int8 is exported for onnxruntime on the cpu, not for {name} on {self.device}: "
                "choose those, or the dtype fp32"
            )
        batch = checked_integer("batch_size", self.batch_size, 1, _MOST)
        vars(self).update(runtime=name, device=str(self.device), batch_size=batch, dtype=dtype)
        if self.threads is not None:
            vars(self).update(threads=checked_integer("threads", self.threads, 1, _MOST))

    def stated(self) -> dict[str, Any]:
        """Its settings in files and digests, where no `dtype` means float32."""
        return {k: v for k, v in asdict(self).items() if (k, v) != ("dtype", "fp32")}

    def resolved(self) -> Target:
        """With its number of threads. Raises `S4Error` if this machine cannot run it."""
        try:
            device = named_device(self.device)
        except S4Error:
            raise S4Error(
                f"this machine has no {self.device} to time: run 's4ext profile' on one that has, "
                "and pass its file as --latency-table, or as target.table in a config"
            ) from None
        if self.runtime == "onnxruntime":
            if not has_onnx():
                raise S4Error(f"ONNX Runtime needs packages that are not installed: {INSTALL_ONNX}")
            if PROVIDERS[device.type] not in onnx_runtime().get_available_providers():
                raise S4Error("this ONNX Runtime has no CUDA: install onnxruntime-gpu in its place")
        return replace(self, threads=self.threads or torch.get_num_threads())
