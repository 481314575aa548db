"""What the race needs of an engine, and plain PyTorch as one."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from s4ext.bench.baseline import PlainLoop
from s4ext.bench.peers.graph import Form, subnet_graph
from s4ext.bench.peers.packages import why_missing
from s4ext.ops import library
from s4ext.space import Subnet
from s4ext.supernet import Supernet

FLOATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
TYPES = (*FLOATS, "int8")

Settings = dict[str, Any]
"""`batch`, the images of a call; `streams`, the calls at once; and the engine's own."""
Runner = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""From batches of float32 images to their logits."""


class Engine(ABC):
    name: ClassVar[str]
    """Its package."""
    devices: ClassVar[tuple[str, ...]]

    def __init__(self, supernet: Supernet, calibration: Tensor) -> None:
        self.supernet, self._calibration = supernet, calibration
        self.device, self.threads = calibration.device, torch.get_num_threads()

    @classmethod
    def why_missing(cls, device: torch.device) -> str | None:
        return why_missing(cls.name)

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def types(self) -> Sequence[str]:
        """Those that it computes in on this machine."""

    def raced_types(self, wanted: Sequence[str]) -> Sequence[str]:
        return [dtype for dtype in self.types() if dtype in wanted]

    def choices(self, dtype: str) -> dict[str, Sequence[Any]]:
        """The values to try of each setting but the batch. The search starts at the first ones."""
        return {}

    @abstractmethod
    def load(self, subnet: Subnet, dtype: str, settings: Settings) -> Runner:
        """All that a new subnet costs, from the supernet's weights on."""

    def graph(self, subnet: Subnet, form: Form) -> bytes:
        return subnet_graph(self.supernet, subnet, form, self._calibration)

    def empty_logits(self, images: Tensor) -> Tensor:
        return images.new_empty(len(images), self.supernet.family.num_classes)


class PyTorch(Engine):
    name, devices = "pytorch", ("cpu", "cuda")

    def __init__(self, supernet: Supernet, calibration: Tensor) -> None:
        super().__init__(supernet, calibration)
        self._loop = functools.cache(lambda dtype: PlainLoop(supernet, dtype))

    @classmethod
    def why_missing(cls, device: torch.device) -> None:
        return None

    def version(self) -> str:
        return str(torch.__version__)

    def types(self) -> Sequence[str]:
        names = {dtype: name for name, dtype in FLOATS.items()}
        return names[library.fastest_dtype(self.device)], "fp32"

    def raced_types(self, wanted: Sequence[str]) -> Sequence[str]:
        """Only its best counts."""
        return super().raced_types(wanted)[:1]

    def load(self, subnet: Subnet, dtype: str, settings: Settings) -> Runner:
        forward = self._loop(FLOATS[dtype]).forward_of(subnet)

        @torch.inference_mode()
        def run(batches: Sequence[Tensor]) -> list[Tensor]:
            return [forward(images.to(FLOATS[dtype])) for images in batches]

        return run
