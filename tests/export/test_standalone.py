"""Every family's program and ONNX files give its logits where s4ext cannot be imported."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import s4ext
from s4ext.families import FAMILIES
from s4ext.steps.step import Branch
from tests.export.models import CLASS_NAMES, PREPROCESSING, pixels, small_model
from tests.families.backbones import tiny_backbone

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

_vit = partial(s4ext.ViT, image_size=12, patch_size=4, num_classes=3, head_dim=8)
CASES = {
    "vit": lambda _: (_vit(), s4ext.Subnet(20, 2, [1, 3], [2, 3.5])),
    "vit-relative": lambda _: (
        _vit(relative_position=True, pool="mean"),
        s4ext.Subnet(20, 1, 2, 1),
    ),
    "vit-stem": lambda _: (_vit(stem_channels=[4, 5]), s4ext.Subnet(20, 1, 2, 1)),
    # Maps of 5, 3, 2 and 1, so that windows shift and are padded.
    "swin": lambda _: (
        s4ext.Swin(image_size=20, num_classes=3, window_size=2, num_heads=(1, 2, 2, 4)),
        s4ext.Subnet(6, 1, mlp_ratio=1),
    ),
    "shunted": lambda _: (
        s4ext.Shunted(image_size=20, num_classes=3),
        s4ext.Subnet(4, 1, mlp_ratio=1),
    ),
    "ladder": lambda folder: (
        s4ext.LadderDecoder(backbone=tiny_backbone(folder, depth=2), num_classes=3, head_dim=8),
        s4ext.Subnet(16, 2, mlp_ratio=1),
    ),
}


def thinned(model):
    """Tracing is slow, so only the second residual step of each kind stays, or the only one."""
    kinds = {type(step) for step in model._steps if isinstance(step, Branch)}
    kept = [[step for step in model._steps if type(step) is kind][:2][-1] for kind in kinds]
    model._steps = tuple(step for step in model._steps if type(step) not in kinds or step in kept)
    return model


def inputs_for(model):
    side = model.family.image_size
    shapes = [(1, side, side), (2, side, side), (7, side, side), (1, 45, 30), (3, 5, 8), (2, 1, 1)]
    return [pixels(batch, 3, *size) for batch, *size in shapes]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: thinned(small_model(*build(tmp_path_factory.mktemp(name))))
        for name, build in CASES.items()
    }


@pytest.fixture(scope="module")
def root(models, tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("s4ext.export.int8.LEAST_WIDTH", 0)
        patch.setattr("s4ext.export.layers._LEAST_INPUTS", 0)
        for name, model in models.items():
            with pytest.warns(s4ext.S4Warning, match="accuracy was not measured"):
                s4ext.export_model(model, root / name, int8=True)
            np.savez(root / name / "inputs.npz", *inputs_for(model))
    return root


@pytest.fixture(scope="module")
def results(root):
    script = Path(__file__).with_name("standalone.py")
    done = subprocess.run([sys.executable, "-I", script, root], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_every_family_has_a_case(models):
    own = {name for name, kind in FAMILIES.items() if kind.__module__.startswith("s4ext.")}
    assert {model.family.name for model in models.values()} == own


@pytest.mark.parametrize("kind", ["pt2", "onnx"])
@pytest.mark.parametrize("name", CASES)
def test_logits_match_at_any_batch_and_image_size(models, results, name, kind):
    model, result = models[name], results[kind][name]
    for images, logits in zip(inputs_for(model), result["logits"], strict=True):
        expected = model(images)
        torch.testing.assert_close(torch.tensor(logits), expected, rtol=0, atol=1e-4)
        assert len(images) == 1 or (expected[0] - expected[1]).abs().max() > 1e-3
    assert result["config"]["class_names"] == list(CLASS_NAMES)
    assert result["config"]["preprocessing"]["std"] == list(PREPROCESSING["std"])


@pytest.mark.parametrize("name", CASES)
def test_int8_is_close_at_any_batch_and_image_size(models, root, results, name):
    result = results["int8"][name]
    for images, logits in zip(inputs_for(models[name]), result["logits"], strict=True):
        expected = models[name](images)
        assert 0 < (torch.tensor(logits) - expected).norm() < 0.05 * expected.norm()
    assert result["config"] == results["onnx"][name]["config"]
    graph = onnx.load(root / name / "model.int8.onnx").graph
    stored = {each.name for each in graph.initializer if len(each.dims) > 1}
    readers = [node.op_type for node in graph.node if stored & set(node.input[1:2])]
    assert "MatMulInteger" in readers
    assert sum(each in ("MatMul", "Gemm", "Conv") for each in readers) <= 1, "it reads the pixels"
    assert {node.domain for node in graph.node} == {""}
