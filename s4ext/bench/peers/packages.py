"""The engines' packages, which are an extra."""

from __future__ import annotations

import sys
from importlib.util import find_spec
from typing import Any

INSTALL = {
    "onnxruntime": "pip install onnx onnxruntime",
    "openvino": "pip install onnx openvino",
    "tensorrt": "pip install onnx tensorrt",
}


def why_missing(package: str) -> str | None:
    absent = [name for name in (package, "onnx") if not find_spec(name)]
    return f"{absent[0]} is not installed: {INSTALL[package]}" if absent else None


def open_vino() -> Any:
    # Importing it reports to Intel and writes in the home folder. If its telemetry cannot be
    # imported, it takes a stub of its own that does neither.
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)
    import openvino

    return openvino
