"""The real runtimes compute what they are meant to time."""

import pytest
import torch

from s4ext import Model, Subnet, Target, ViT
from s4ext.families.ladder import Query
from s4ext.latency import runtimes
from s4ext.latency.pieces import Entrance, StepPiece
from s4ext.latency.stopwatch import running
from s4ext.steps.attention import Attention
from s4ext.steps.merge import Merge
from s4ext.steps.mlp import Mlp
from s4ext.steps.step import Branch
from s4ext.steps.stream import Stream
from tests.networks import randomise


def outputs(call):
    given = call()
    if hasattr(given, "copy_outputs_to_cpu"):
        return tuple(map(torch.from_numpy, given.copy_outputs_to_cpu()))
    return given if isinstance(given, tuple) else (given,)


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "fp32") for name in runtimes.RUNTIMES), ("onnxruntime", "int8")]
)
def test_pieces_and_models_give_their_own_outputs(name, dtype, monkeypatch):
    def check(call, expected, has_weights=True):
        if dtype == "fp32" or not has_weights:
            torch.testing.assert_close(outputs(call), expected, atol=1e-4, rtol=1e-4)
        else:
            for own, exact in zip(outputs(call), expected, strict=True):
                assert 1e-4 < (own - exact).norm() / exact.norm() < 0.03

    if dtype == "int8":
        monkeypatch.setattr("s4ext.export.int8.LEAST_WIDTH", 0)
        monkeypatch.setattr("s4ext.export.layers._LEAST_INPUTS", 0)
    x, sizes = torch.empty(2, 7, 8), torch.empty(2, 7)
    steps = {
        Attention("a", 7, 8, 2, 1e-6, head_dim=4, keyed=True): x,
        Merge(7, 8, 2, prefix_tokens=1, head_dim=4, sized=True): Stream(x, sizes, x[..., :4]),
        Query(8): x,
        Mlp("b", 7, 8, 5, 1e-6, sized=True): Stream(x, sizes),
    }
    family = ViT(image_size=4, patch_size=4, num_classes=3, by_channels=True)
    model = randomise(Model(family, Subnet(embed_dim=8, depth=1, num_heads=0, mlp_channels=4)))
    images = torch.randint(256, (2, 3, 4, 4), dtype=torch.uint8)
    monkeypatch.setattr(runtimes, "sample_images", lambda family, batch: images[:batch])
    with running(Target(name, batch_size=2, threads=1, dtype=dtype)) as (_, runtime):
        entrance = Entrance(family, model.subnet, 2)
        pieces = [
            entrance,
            *(randomise(StepPiece(step, given, x.clone())) for step, given in steps.items()),
        ]
        for piece, call in zip(pieces, runtime.pieces(pieces), strict=True):
            check(call, piece(*piece.inputs), isinstance(getattr(piece, "step", 0), Branch))
        call, expected = runtime.model(model), (model.eval()(images),)
        check(call, expected)
        if dtype == "fp32":
            torch.testing.assert_close(outputs(call), expected)
