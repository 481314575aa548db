"""The engines' packages, which are an extra. Each would report its use to its maker."""

from __future__ import annotations

import os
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


def switch_off_telemetry() -> None:
    """For this process. It must come before the engines' first import."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # When this import fails, OpenVINO takes a stub of its own that sends and writes nothing.
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)
