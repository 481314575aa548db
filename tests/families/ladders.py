"""Small ladder decoders, and the same network written out in float64."""

import pytest
import torch
import torch.nn.functional as F

import s4ext
from s4ext.families.backbone import Backbone
from s4ext.families.ladder import LadderDecoder
from s4ext.families.native_backbone import NativeBackbone
from tests.families.backbones import tiny_backbone
from tests.networks import randomise

CHOICES = {"embed_dim": [16, 40], "depth": [1, 2, 3], "mlp_ratio": [1, 3.3]}
HEAD_DIM, CLASSES = 8, 7


def small_ladder(backbone, choices=CHOICES, **options):
    family = LadderDecoder(backbone=backbone, num_classes=CLASSES, head_dim=HEAD_DIM, **options)
    return randomise(s4ext.Supernet(s4ext.SearchSpace(family, **choices))).eval()


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return tiny_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture
def backbone_images(monkeypatch):
    """The size of each batch that any backbone has run on."""
    sizes = []
    for owner, name in ((Backbone, "forward"), (NativeBackbone, "__call__")):
        run = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, run=run: sizes.append(len(a[1])) or run(*a))
    return sizes


def labelled_pixels(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.randint(256, (count, 3, 16, 16), generator=generator, dtype=torch.uint8)
    return pixels, torch.randint(CLASSES, (count,), generator=generator)


def layer_outputs(layers, run):
    outputs = []
    for layer in layers:
        layer.register_forward_hook(
            lambda _, __, y: outputs.append(y[0] if type(y) is tuple else y)
        )
    run()
    return outputs


def written_out(model, outputs):
    """An extracted model's logits, from the outputs of all of its backbone's layers."""
    weights = {name: value.detach().double() for name, value in model.named_parameters()}

    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    def linear(x, name, part=...):
        return x @ weights[f"{name}.weight"][part].T + weights[f"{name}.bias"][part]

    def heads(x):
        return x.unflatten(-1, (-1, model.family.head_dim))

    x = weights["query"][0].expand(len(outputs[0]), -1)
    for i in range(model.subnet.depth):
        block = f"blocks.{i}"
        tokens = norm(outputs[-1 - i].double(), f"{block}.token_norm")
        q = heads(linear(norm(x, f"{block}.norm1"), f"{block}.attn.q"))
        k, v = (heads(linear(tokens, f"{block}.attn.kv", part)) for part in range(2))
        shares = (torch.einsum("bhc,bthc->bht", q, k) / q.shape[-1] ** 0.5).softmax(-1)
        x = x + linear(torch.einsum("bht,bthc->bhc", shares, v).flatten(1), f"{block}.attn.proj")
        hidden = F.gelu(linear(norm(x, f"{block}.norm2"), f"{block}.mlp.fc1"))
        x = x + linear(hidden, f"{block}.mlp.fc2")
    return linear(norm(x, "norm"), "head")
