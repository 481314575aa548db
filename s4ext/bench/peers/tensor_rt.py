"""TensorRT 10 or later, on a strongly typed graph."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from s4ext.bench.peers.engine import FLOATS, Engine, Runner, Settings
from s4ext.bench.peers.graph import INPUT, OUTPUT, Form
from s4ext.errors import BackendError
from s4ext.ops import library
from s4ext.space import Subnet


class TensorRt(Engine):
    name, devices = "tensorrt", ("cuda",)

    def version(self) -> str:
        import tensorrt

        return tensorrt.__version__

    def types(self) -> Sequence[str]:
        has_bf16 = library.fastest_dtype(self.device) == torch.bfloat16
        return ("bf16", "fp16", "int8") if has_bf16 else ("fp16", "int8")

    @cached_property
    def _tools(self) -> tuple[Any, Any, Any, Any, Any]:
        """With one cache of its kernels' timings, which shortens each later build."""
        import tensorrt

        logger = tensorrt.Logger(tensorrt.Logger.ERROR)
        builder = tensorrt.Builder(logger)
        config = builder.create_builder_config()
        config.set_timing_cache(cache := config.create_timing_cache(b""), False)
        return logger, builder, config, tensorrt.Runtime(logger), cache

    def _built(self, graph: bytes) -> Any:
        import tensorrt

        logger, builder, config, runtime, _ = self._tools
        flags = 1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = builder.create_network(flags)
        parser = tensorrt.OnnxParser(network, logger)
        if not parser.parse(graph):
            raise BackendError(f"it cannot read the graph: {parser.get_error(0)}")
        if (plan := builder.build_serialized_network(network, config)) is None:
            raise BackendError("it built no engine: see its message above")
        return runtime.deserialize_cuda_engine(plan)

    def load(self, subnet: Subnet, dtype: str, settings: Settings) -> Runner:
        floats = FLOATS.get(dtype, torch.float16)
        form = Form(settings["batch"], floats, int8="qdq" if dtype == "int8" else None)
        with torch.cuda.device(self.device):
            context = self._built(self.graph(subnet, form)).create_execution_context()
        stream = torch.cuda.Stream(self.device)

        def run(batches: Sequence[Tensor]) -> list[Tensor]:
            logits = list(map(self.empty_logits, batches))
            with torch.cuda.device(self.device):
                for images, own in zip(batches, logits, strict=True):
                    context.set_tensor_address(INPUT, images.data_ptr())
                    context.set_tensor_address(OUTPUT, own.data_ptr())
                    if not context.execute_async_v3(stream.cuda_stream):
                        raise BackendError("a call failed: see its message above")
            stream.synchronize()
            return logits

        return run
