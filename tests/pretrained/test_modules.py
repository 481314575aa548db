"""Modules that subclass, adapt or wrap a ViT give their own logits, or are refused."""

import copy

import pytest
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn.utils import prune

from s4ext import LadderDecoder, Pretrained, S4Error, Subnet, Supernet
from tests.networks import random_images, randomise
from tests.pretrained.originals import assert_largest_is, timm_vit, transformers_model


def assert_is_kept(model, reference=None):
    before = copy.deepcopy({name: value.detach() for name, value in model.state_dict().items()})
    modes = [part.training for part in model.modules()]
    supernet = Supernet.from_pretrained(model, order=False)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert [part.training for part in model.modules()] == modes
    assert not any(part._forward_hooks for part in model.modules())
    model.eval().float()
    assert_largest_is(reference or model, supernet)
    return supernet


class Around(nn.Module):
    def __init__(self, vit, forward, **layers):
        super().__init__()
        self.net, self.own, self._forward = vit, randomise(nn.ModuleDict(layers), 1), forward

    def forward(self, images):
        return self._forward(self, images)


class LowRank(nn.Module):
    def __init__(self, layer):
        super().__init__()
        down, up = nn.Linear(layer.in_features, 2), nn.Linear(2, layer.out_features)
        self.change, self.layer = randomise(nn.Sequential(nn.Dropout(), down, up)), layer

    def forward(self, x):
        return self.layer(x) + self.change(x) / 4


def changed(model, change):
    change(model)
    return model


def subclassed(model, **methods):
    model.__class__ = type("Own", (type(model),), methods)
    return model


def headless():
    return timm_vit(num_classes=0)


def on_tokens(pool):
    def forward(self, images):
        return {"loss": None, "logits": self.own.fc(pool(self.net(images)))}

    model = Around(transformers_model("ViTModel"), forward, fc=nn.Linear(32, 3))
    return model, lambda images: model(images)["logits"]


KEPT = {
    "subclass of timm": lambda: subclassed(timm_vit(drop_rate=0.5).train()),
    "subclass of transformers": lambda: subclassed(transformers_model()),
    "parallel": lambda: nn.DataParallel(timm_vit()),
    "head outside": lambda: nn.Sequential(headless(), nn.Dropout(), nn.Linear(32, 3)),
    "head after the head": lambda: nn.Sequential(timm_vit(), nn.Linear(5, 3, bias=False)),
    "head with a batch norm": lambda: changed(
        timm_vit(), lambda m: m.add_module("head", nn.Sequential(nn.BatchNorm1d(32), m.head))
    ),
    "sliced": lambda: changed(timm_vit(depth=4), lambda m: m.add_module("blocks", m.blocks[1::2])),
    "block left out": lambda: changed(timm_vit(), lambda m: m.blocks.__setitem__(0, nn.Identity())),
    "low rank": lambda: changed(
        timm_vit(), lambda m: m.blocks[1].mlp.add_module("fc2", LowRank(m.blocks[1].mlp.fc2))
    ),
    "pruned": lambda: changed(timm_vit(), lambda m: prune.l1_unstructured(m.head, "weight", 0.5)),
    "bfloat16": lambda: timm_vit().bfloat16(),
}


@pytest.mark.parametrize("kind", KEPT)
def test_a_module_keeps_its_function_and_is_left_as_it_was(kind):
    assert_is_kept(KEPT[kind]())


def test_a_compiled_module_is_not_compiled_to_read_it():
    def refuse(*_):
        raise AssertionError

    model = timm_vit()
    assert_is_kept(torch.compile(model, backend=refuse), model)


@pytest.mark.parametrize(
    ("pool", "tokens"),
    [("cls", lambda out: out[0][:, 0]), ("mean", lambda out: out[0][:, 1:].mean(1))],
)
def test_a_head_of_ones_own_on_the_tokens(pool, tokens):
    assert assert_is_kept(*on_tokens(tokens)).family.pool == pool


def test_probabilities_come_from_the_logits():
    model = timm_vit()
    assert_is_kept(nn.Sequential(model, nn.LogSoftmax(1)), model)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (timm_vit, {"target_modules": ["qkv", "proj", "head"], "lora_alpha": 3}),
        (timm_vit, {"target_modules": ["fc1"], "use_dora": True, "modules_to_save": ["head"]}),
        (transformers_model, {"target_modules": "all-linear", "modules_to_save": ["classifier"]}),
    ],
)
def test_pefts_adapters_are_merged(make, options):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(make(), peft.LoraConfig(r=2, lora_dropout=0.3, **options))
    assert_is_kept(randomise(model, 2))


def test_transformers_wrapper_of_timm(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.TimmWrapperConfig(
        architecture="vit_tiny_patch16_224",
        model_args={"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 1},
        pretrained_cfg={"mean": [0.1] * 3, "std": [0.2] * 3, "crop_pct": 0.8},
        id2label={0: "b", 1: "a"},
    )
    model = randomise(transformers.TimmWrapperForImageClassification(config))
    model.save_pretrained(tmp_path)
    for supernet in (assert_is_kept(model), Supernet.from_pretrained(tmp_path, order=False)):
        assert_largest_is(model, supernet)
        assert supernet.class_names == ("b", "a")
        assert (supernet.preprocessing.mean[0], supernet.preprocessing.resized_side) == (0.1, 20)
    ladder = LadderDecoder(backbone=tmp_path, num_classes=2, head_dim=4)
    backbone, images = ladder.front_end(Subnet(4, 1, mlp_ratio=1)), random_images(ladder, 2)
    tokens = model.timm_model.norm(backbone(images)[:, 0])
    torch.testing.assert_close(tokens, model.timm_model.forward_features(images))


def zero_head(model):
    nn.init.zeros_(model.head.weight)
    model.blocks[0].attn.register_forward_hook(lambda *hooked: 1.01 * hooked[-1])


OTHER = "computes something other than a plain ViT"
REFUSED = {
    "temperature": (
        lambda: subclassed(timm_vit(), forward=lambda m, x: VisionTransformer.forward(m, x) / 2),
        f"a Own, {OTHER}",
    ),
    "scaled input": (lambda: Around(timm_vit(), lambda m, x: m.net(2 * x - 1)), OTHER),
    "hook under a zero head": (lambda: changed(timm_vit(), zero_head), OTHER),
    "pooler": (lambda: on_tokens(lambda out: out.pooler_output)[0], OTHER),
    "activation between heads": (
        lambda: nn.Sequential(timm_vit(), nn.ReLU(inplace=True), nn.Linear(5, 3)),
        OTHER,
    ),
    "deep head": (
        lambda: nn.Sequential(headless(), nn.Sequential(nn.Linear(32, 9), nn.GELU())),
        r"a head that is not linear \(1\)",
    ),
    "two heads": (
        lambda: Around(
            headless(),
            lambda m, x: m.own.a(y := m.net(x)) + m.own.b(y),
            a=nn.Linear(32, 3),
            b=nn.Linear(32, 3),
        ),
        r"a second head \(own\.b\)",
    ),
    "two ViTs": (lambda: nn.ModuleDict({"a": timm_vit(), "b": timm_vit()}), "the ViTs a and b"),
    "no forward": (lambda: nn.ModuleDict({"a": timm_vit()}), "ModuleDict, cannot be run"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_module_that_computes_something_else_is_refused(kind):
    make, message = REFUSED[kind]
    with pytest.raises(S4Error, match=message):
        Pretrained(make())
