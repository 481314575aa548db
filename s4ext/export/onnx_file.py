"""A traced program as ONNX. Its packages are an extra, so they load only here."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.export import ExportedProgram

from s4ext.export.program import CONFIG, INPUT, OUTPUT, Classifier, without_stack_traces

INSTALL_ONNX = "pip install onnx onnxruntime onnxscript"

OPSET = 18  # The first whose Resize has antialiasing.


def has_onnx() -> bool:
    return all(map(find_spec, ("onnx", "onnxscript", "onnxruntime")))


def onnx_runtime() -> ModuleType:
    # Its builds report their use to Microsoft, unless this is set before they load.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    module: ModuleType = onnxruntime
    return module


def open_session(
    graph: Path | bytes, threads: int | None = None, provider: object = "CPUExecutionProvider"
) -> Any:
    runtime = onnx_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or torch.get_num_threads(), 3
    # Or one session's idle threads would take the cores from the next that is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return runtime.InferenceSession(graph, options, providers=[provider])


@without_stack_traces()
def convert(program: ExportedProgram, **options: Any) -> torch.onnx.ONNXProgram:
    converted = torch.onnx.export(program, opset_version=OPSET, verbose=False, **options)
    assert converted is not None
    _reorder_gelus(converted.model.graph)
    return converted


def _reorder_gelus(graph: Any) -> None:
    """From x * (0.5 * (erf + 1)) to (x * (erf + 1)) * 0.5, which ONNX Runtime fuses."""
    for erf in (node for node in graph if node.op_type == "Erf"):
        chain = [erf]
        while len(chain) < 4 and len(readers := chain[-1].successors()) == 1:
            chain += readers
        if [node.op_type for node in chain[1:]] == ["Add", "Mul", "Mul"]:
            inner, outer = chain[2:]
            half, x = inner.inputs[0], outer.inputs[0]
            if half.const_value is not None and outer.inputs[1] is inner.outputs[0]:
                inner.replace_input_with(0, x)
                outer.replace_input_with(0, half)


def as_onnx(classifier: Classifier, program: ExportedProgram) -> torch.onnx.ONNXProgram:
    shapes = (classifier.free_axes,)
    return convert(program, input_names=[INPUT], output_names=[OUTPUT], dynamic_shapes=shapes)


def write_onnx(
    classifier: Classifier, program: ExportedProgram, config: str, path: Path
) -> torch.onnx.ONNXProgram:
    converted = as_onnx(classifier, program)
    converted.model.metadata_props[CONFIG] = config
    converted.save(path)
    session = open_session(path)
    classifier.check(
        path, lambda images: torch.from_numpy(session.run(None, {INPUT: images.numpy()})[0])
    )
    return converted
