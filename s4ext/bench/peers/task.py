"""The images and weights that all sides get, and an engine's subnet made ready to be timed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from s4ext.bench.agreement import disagreement, relative_error
from s4ext.bench.baseline import PlainLoop
from s4ext.bench.peers.engine import FLOATS, Engine, Settings
from s4ext.bench.peers.timing import seconds_alone
from s4ext.bench.workloads import Workload
from s4ext.errors import BackendError
from s4ext.space import Subnet

_CHECKED_IMAGES = _CALIBRATION_IMAGES = 2


@dataclass(frozen=True)
class Loaded:
    """Checked and warmed up."""

    work: Callable[[], object]
    images: int
    """Of one `work()`."""
    first_seconds: float
    """From the supernet's weights to the first logits."""
    first_images: int
    error: float


class Task:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.device, self.sizes = workload, device, workload.sizes(device)
        self.supernet = workload.supernet(device)
        self.images = workload.images(self.sizes.images, device, torch.float32)
        self.calibration = self.images[-_CALIBRATION_IMAGES:]
        self._pytorch = functools.cache(self._logits)

    @torch.inference_mode()
    def _logits(self, subnet: Subnet, dtype: torch.dtype) -> Tensor:
        forward = PlainLoop(self.supernet, dtype).forward_of(subnet)
        return forward(self.images[:_CHECKED_IMAGES].to(dtype))

    def checked_images(self, count: int) -> Tensor:
        """The few whose logits are known, over and over."""
        return self.images[torch.arange(count) % _CHECKED_IMAGES]

    def check(self, logits: Tensor, subnet: Subnet, dtype: str) -> float:
        """The relative error of the logits of `checked_images`. Raises if it is too large."""
        rows = torch.arange(len(logits)) % _CHECKED_IMAGES
        exact = self._pytorch(subnet, torch.float64)[rows]
        pytorch = self._pytorch(subnet, FLOATS.get(dtype, torch.float64))[rows]
        if reason := disagreement(logits, pytorch, exact, FLOATS.get(dtype, torch.int8)):
            raise BackendError(f"its logits disagree with PyTorch's in float64: {reason}")
        return relative_error(logits, exact)

    def load(
        self, engine: Engine, subnet: Subnet, dtype: str, settings: Settings, count: int
    ) -> Loaded:
        """Its work is at least `count` images."""
        batch = settings["batch"]
        at_once = batch * settings.get("streams", 1)

        def whole_batches(images: int) -> int:
            """Enough that no stream is left idle."""
            return math.ceil(images / at_once) * at_once

        first, made = self.checked_images(whole_batches(_CHECKED_IMAGES)), []

        def start() -> None:
            run = engine.load(subnet, dtype, settings)
            made.append((run, run(first.split(batch))))

        first_seconds = seconds_alone(start, self.device)
        ((run, logits),) = made
        error = self.check(torch.cat(list(logits)), subnet, dtype)
        count, images = whole_batches(count), self.images
        if count > len(images):
            images = images[torch.arange(count) % len(images)]
        batches = images[:count].split(batch)
        return Loaded(lambda: run(batches), count, first_seconds, len(first), error)
