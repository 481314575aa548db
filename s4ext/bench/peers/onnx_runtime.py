"""ONNX Runtime, on its CPU or CUDA provider."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from s4ext.bench.peers.engine import Engine, Runner, Settings
from s4ext.bench.peers.graph import INPUT, OUTPUT, Form
from s4ext.errors import BackendError
from s4ext.export.onnx_file import onnx_runtime, open_session
from s4ext.latency.target import PROVIDERS
from s4ext.space import Subnet


class OnnxRuntime(Engine):
    name, devices = "onnxruntime", ("cpu", "cuda")

    @classmethod
    def why_missing(cls, device: torch.device) -> str | None:
        if (reason := super().why_missing(device)) or device.type == "cpu":
            return reason
        if PROVIDERS["cuda"] not in onnx_runtime().get_available_providers():
            return "this onnxruntime has no CUDA: pip install onnxruntime-gpu in its place"
        return None

    def version(self) -> str:
        return onnx_runtime().__version__

    def types(self) -> Sequence[str]:
        return ("fp32", "int8") if self.device.type == "cpu" else ("fp16",)

    def choices(self, dtype: str) -> dict[str, Sequence[Any]]:
        return {
            "streams": (self.threads, 1) if self.device.type == "cpu" else (1,),
            "attention": ("contrib", "onnx", "matmul"),
            **({"scales": ("dynamic", "static")} if dtype == "int8" else {}),
        }

    def _session(self, graph: bytes, threads: int) -> Any:
        name, on_cpu = PROVIDERS[self.device.type], self.device.type == "cpu"
        provider = name if on_cpu else (name, {"device_id": self.device.index or 0})
        session = open_session(graph, threads, provider)
        if session.get_providers()[0] != name:
            raise BackendError(f"{name} did not start: see its message above")
        return session

    def load(self, subnet: Subnet, dtype: str, settings: Settings) -> Runner:
        floats = torch.float16 if dtype == "fp16" else torch.float32
        form = Form(settings["batch"], floats, settings["attention"], settings.get("scales"))
        session = self._session(self.graph(subnet, form), self.threads // settings["streams"])
        place = (self.device.type, self.device.index or 0, np.float32)

        def call(images: Tensor) -> Tensor:
            binding, logits = session.io_binding(), self.empty_logits(images)
            binding.bind_input(INPUT, *place, tuple(images.shape), images.data_ptr())
            binding.bind_output(OUTPUT, *place, tuple(logits.shape), logits.data_ptr())
            session.run_with_iobinding(binding)
            return logits

        def run(batches: Sequence[Tensor]) -> list[Tensor]:
            # The streams share one session, and so one copy of the weights in the cache.
            with ThreadPoolExecutor(settings["streams"]) as streams:
                return list(streams.map(call, batches))

        return run
