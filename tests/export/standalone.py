"""Runs the exports in a folder's subfolders, as a program that lacks s4ext would."""

import json
import sys
from functools import partial
from pathlib import Path

sys.modules["s4ext"] = sys.modules["timm"] = sys.modules["transformers"] = None


def run_onnx(folder, inputs, name="model.onnx"):
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / name)
    logits = [session.run(["logits"], {"images": images})[0].tolist() for images in inputs]
    config = session.get_modelmeta().custom_metadata_map["config.json"]
    return {"logits": logits, "config": json.loads(config)}


def run_program(folder, inputs):
    import torch

    files = {"config.json": ""}
    module = torch.export.load(folder / "model.pt2", extra_files=files).module()
    logits = [module(torch.from_numpy(images)).numpy().tolist() for images in inputs]
    return {"logits": logits, "config": json.loads(files["config.json"])}


if __name__ == "__main__":
    import numpy as np

    results = {}
    run_int8 = partial(run_onnx, name="model.int8.onnx")
    for name, run in [("onnx", run_onnx), ("int8", run_int8), ("pt2", run_program)]:
        assert "torch" not in sys.modules
        results[name] = {
            folder.name: run(folder, np.load(folder / "inputs.npz").values())
            for folder in Path(sys.argv[1]).iterdir()
        }
    print(json.dumps(results))
