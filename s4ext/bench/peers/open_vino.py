"""OpenVINO on a CPU, with asynchronous requests."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from s4ext.bench.peers.engine import TYPES, Engine, Runner, Settings
from s4ext.bench.peers.graph import Form
from s4ext.bench.peers.packages import open_vino
from s4ext.space import Subnet

_PRECISIONS = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}
# So that a stream never waits for Python to hand it the next batch.
_REQUESTS_A_STREAM = 2


class OpenVino(Engine):
    name, devices = "openvino", ("cpu",)

    @cached_property
    def _core(self) -> Any:
        return open_vino().Core()

    def version(self) -> str:
        return open_vino().__version__.partition("-")[0]

    def types(self) -> Sequence[str]:
        offered = self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        return [name for name in TYPES if name.upper() in offered]

    def choices(self, dtype: str) -> dict[str, Sequence[Any]]:
        streams = (self.threads, max(self.threads // 4, 1), 1)
        if dtype != "int8":
            return {"streams": streams}
        floats = [name for name in ("bf16", "fp16", "fp32") if name in self.types()]
        return {"streams": streams, "attention": ("matmul", "int8"), "floats": floats}

    def load(self, subnet: Subnet, dtype: str, settings: Settings) -> Runner:
        attention, streams = settings.get("attention", "matmul"), settings["streams"]
        form = Form(settings["batch"], attention=attention, int8="qdq" if dtype == "int8" else None)
        properties = {
            "PERFORMANCE_HINT": "THROUGHPUT" if streams > 1 else "LATENCY",
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": self.threads,
            "INFERENCE_PRECISION_HINT": _PRECISIONS[settings.get("floats", dtype)],
        }
        model = self._core.read_model(self.graph(subnet, form))
        compiled = self._core.compile_model(model, "CPU", properties)
        queue = open_vino().AsyncInferQueue(compiled, _REQUESTS_A_STREAM * streams)
        queue.set_callback(_copy_out)

        def run(batches: Sequence[Tensor]) -> list[Tensor]:
            logits = list(map(self.empty_logits, batches))
            for images, own in zip(batches, logits, strict=True):
                queue.start_async(images.numpy(), own.numpy(), share_inputs=True)
            queue.wait_all()
            return logits

        return run


def _copy_out(request: Any, logits: Any) -> None:
    logits[:] = request.get_output_tensor().data
