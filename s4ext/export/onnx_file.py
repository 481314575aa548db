"""A traced program as ONNX. Its packages are an extra, so they load only here."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

import torch
from torch.export import ExportedProgram

from s4ext.export.program import CONFIG, INPUT, OUTPUT, Classifier

INSTALL_ONNX = "pip install onnx onnxruntime onnxscript"

OPSET = 18  # The first whose Resize has antialiasing.


def has_onnx() -> bool:
    return all(map(find_spec, ("onnx", "onnxscript", "onnxruntime")))


def as_onnx(classifier: Classifier, program: ExportedProgram) -> torch.onnx.ONNXProgram:
    converted = torch.onnx.export(
        program,
        input_names=[INPUT],
        output_names=[OUTPUT],
        dynamic_shapes=(classifier.free_axes,),
        opset_version=OPSET,
        verbose=False,
    )
    assert converted is not None
    return converted


def write_onnx(classifier: Classifier, program: ExportedProgram, config: str, path: Path) -> None:
    import onnxruntime

    converted = as_onnx(classifier, program)
    converted.model.metadata_props[CONFIG] = config
    converted.save(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    classifier.check(
        path, lambda images: torch.from_numpy(session.run(None, {INPUT: images.numpy()})[0])
    )
