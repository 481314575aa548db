"""Exports models and pieces, and loads them into a target's runtime, ready to be called."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import compress, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from s4ext.devices import named_device
from s4ext.errors import S4Error
from s4ext.export.onnx_file import as_onnx, convert, onnx_runtime, open_session
from s4ext.export.program import Classifier, trace, without_stack_traces
from s4ext.latency.pieces import Piece, sample_images
from s4ext.latency.target import PROVIDERS, Target
from s4ext.supernet import Model

Call = Callable[[], object]
"""Runs once, on inputs that are on the device already, and returns when the work is done."""

# One export has a fixed cost of several pieces, and a graph in memory holds at most 2 GB.
_PIECES_AN_EXPORT, _ELEMENTS_AN_EXPORT = 32, 1 << 26


class Runtime(Protocol):
    def model(self, model: Model) -> Call:
        """What `export_model` writes for images of the model's own size."""

    def pieces(self, pieces: Iterable[Piece]) -> Iterator[Call]:
        """With fixed shapes, which export several times as fast."""


@without_stack_traces()
def _traced(module: nn.Module, inputs: tuple[Any, ...]) -> ExportedProgram:
    # First for real, or the trace's fake tensors would stay in caches that all models share.
    module(*inputs)
    return torch.export.export(module, inputs, strict=False)


class PyTorch:
    def __init__(self, target: Target) -> None:
        self._batch, self._device = target.batch_size, named_device(target.device)

    def model(self, model: Model) -> Call:
        images = sample_images(model.family, self._batch)
        return self._loaded(trace(Classifier(model, resize=False)), [images])

    def pieces(self, pieces: Iterable[Piece]) -> Iterator[Call]:
        for piece in pieces:
            yield self._loaded(_traced(piece, piece.inputs), piece.inputs)

    def _loaded(self, program: ExportedProgram, inputs: Sequence[Tensor]) -> Call:
        if self._device.type == "cpu":
            return partial(program.module(), *inputs)
        from torch.export.passes import move_to_device_pass

        module = move_to_device_pass(program, self._device).module()
        moved = [each.to(self._device) for each in inputs]

        def call() -> object:
            outputs = module(*moved)
            torch.cuda.synchronize(self._device)
            return outputs

        return call


class _SideBySide(nn.Module):
    """Runs each piece on its own inputs."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        super().__init__()
        self.pieces = nn.ModuleList(pieces)
        self.eval()

    def forward(self, inputs: Sequence[Sequence[Tensor]]) -> list[tuple[Tensor, ...]]:
        return [piece(*own) for piece, own in zip(self.pieces, inputs, strict=True)]


class OnnxRuntime:
    def __init__(self, target: Target) -> None:
        self._target, self._device = target, named_device(target.device)

    def model(self, model: Model) -> Call:
        classifier = Classifier(model, resize=False)
        converted = as_onnx(classifier, trace(classifier))
        self._in_its_type(converted, [True])
        # Through a file, since large weights need one of their own.
        with TemporaryDirectory() as folder:
            converted.save(path := Path(folder, "model.onnx"))
            return self._loaded(path, [sample_images(model.family, self._target.batch_size)])

    def pieces(self, pieces: Iterable[Piece]) -> Iterator[Call]:
        group: list[Piece] = []
        for piece in pieces:
            group.append(piece)
            elements = sum(t.numel() for each in group for t in each.state_dict().values())
            if len(group) == _PIECES_AN_EXPORT or elements > _ELEMENTS_AN_EXPORT:
                yield from self._split(group)
                group = []
        yield from self._split(group) if group else ()

    def _in_its_type(self, converted: torch.onnx.ONNXProgram, are_pixels: Sequence[bool]) -> None:
        """`are_pixels` has an entry for each of the graph's inputs."""
        if self._target.dtype == "int8":
            from s4ext.export.int8 import quantise
            from s4ext.export.layers import layers_of

            pixels = list(compress(converted.model.graph.inputs, are_pixels))
            quantise(converted.model, layers_of(converted.model, pixels))

    def _split(self, pieces: Sequence[Piece]) -> Iterator[Call]:
        """One export, cut into a graph for each piece."""
        from onnx.helper import make_node
        from onnx.utils import Extractor

        given = ([piece.inputs for piece in pieces],)
        program = _traced(_SideBySide(pieces), given)
        converted = convert(program)
        self._in_its_type(converted, [each.reads_pixels for each in pieces for _ in each.inputs])
        whole = converted.model_proto
        # The extractor loses an output that is a constant, such as a learned query.
        constants = {each.name for each in whole.graph.initializer}
        for output in (each for each in whole.graph.output if each.name in constants):
            whole.graph.node.append(make_node("Identity", [output.name], [f"{output.name}.copy"]))
            output.name += ".copy"
        inputs, outputs = ((v.name for v in own) for own in (whole.graph.input, whole.graph.output))
        extractor, by_piece = Extractor(whole), program.call_spec.out_spec
        counts = [len(own) for own in by_piece.unflatten([None] * by_piece.num_leaves)]
        for piece, count in zip(pieces, counts, strict=True):
            names = list(islice(inputs, len(piece.inputs))), list(islice(outputs, count))
            yield self._loaded(extractor.extract_model(*names).SerializeToString(), piece.inputs)

    def _loaded(self, graph: Path | bytes, inputs: Sequence[Tensor]) -> Call:
        place = self._device.type, self._device.index or 0
        name = PROVIDERS[self._device.type]
        provider = name if self._device.type == "cpu" else (name, {"device_id": place[1]})
        session = open_session(graph, self._target.threads, provider)
        if session.get_providers()[0] != name:
            raise S4Error(f"ONNX Runtime cannot use {self._target.device}: see its message above")
        binding = session.io_binding()
        values = [onnx_runtime().OrtValue.ortvalue_from_numpy(x.numpy(), *place) for x in inputs]
        for declared, value in zip(session.get_inputs(), values, strict=True):
            binding.bind_ortvalue_input(declared.name, value)
        for declared in session.get_outputs():
            binding.bind_output(declared.name, *place)

        def call(_kept_alive: object = values) -> object:
            session.run_with_iobinding(binding)
            return binding

        return call


RUNTIMES: dict[str, Callable[[Target], Runtime]] = {"pytorch": PyTorch, "onnxruntime": OnnxRuntime}
