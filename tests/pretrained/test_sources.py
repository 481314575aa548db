"""Checkpoints, state dicts and folders, as training scripts save them."""

import argparse
import collections
import json
import pathlib

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from s4ext import Pretrained, S4Error, Supernet
from s4ext.pretrained.weight_files import read_checkpoint
from tests.networks import randomise
from tests.pretrained.originals import CLASSES, HF_SWIN, assert_largest_is, transformers_model

pytestmark = pytest.mark.filterwarnings("ignore:.*no image processor")

NAME = "test_vit.r160_in1k"


def tuned(**options):
    return randomise(timm.create_model(NAME, **{"num_classes": 3, "img_size": 32} | options)).eval()


def prefixed(prefix, model):
    return {prefix + name: value for name, value in model.state_dict().items()}


def start(source, **options):
    return Supernet.from_pretrained(source, order=False, **options)


class AttributeDict(dict):
    """As Lightning's."""


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("prefix", ["", "module.", "model.", "_orig_mod.module.backbone."])
def test_a_state_dict_with_its_architecture(tmp_path, prefix):
    model = tuned()
    state = prefixed(prefix, model)
    save_file(state, tmp_path / "a.safetensors")
    torch.save({"epoch": 1, "net": state, "optimizer": {"state": {}}}, tmp_path / "b.pt")
    for source in (state, tmp_path / "a.safetensors", str(tmp_path / "b.pt")):
        assert_largest_is(model, start(source, architecture=NAME))
        with pytest.raises(S4Error, match="name the model that they were trained from"):
            Pretrained(source)
    (tmp_path / "config.json").write_text(json.dumps({"architecture": NAME}))
    assert start(tmp_path / "b.pt").preprocessing.geometry.crop_pct == 0.95


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_lightnings_checkpoint_loads_and_runs_nothing(tmp_path, protocol):
    backbone, head = tuned(num_classes=0), torch.nn.Linear(64, 3)
    state = prefixed("backbone.", backbone) | prefixed("fc.", head)
    options = AttributeDict(model_name=NAME, root=pathlib.Path("data"), lr=np.float64(0.1))
    stored = {
        "state_dict": state | {"loss_fn.weight": torch.ones(3)},
        "hyper_parameters": options,
        "callbacks": collections.defaultdict(list, best=Trap(tmp_path / "opened")),
        "others": [{1, 2}, collections.deque([b"a"]), {pathlib.Path("a"): torch.float16}, len],
    }
    torch.save(stored, tmp_path / "last.ckpt", pickle_protocol=protocol)
    assert_largest_is(lambda images: head(backbone(images)), start(tmp_path / "last.ckpt"))
    assert not (tmp_path / "opened").exists()


@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_are_read_as_pytorch_reads_them(tmp_path, protocol):
    whole, noted = torch.randn(4, 6), torch.arange(3)
    noted.note = "kept beside the values"
    views = [whole, whole.T[1:, ::2], whole[2, 3], whole[:0], torch.nn.Parameter(whole), noted]
    views += [whole.to(dtype) for dtype in (torch.float16, torch.bfloat16, torch.bool)]
    state = {f"layer.{index}": view for index, view in enumerate(views)}
    torch.save(collections.OrderedDict(state), tmp_path / "a.pt", pickle_protocol=protocol)
    torch.testing.assert_close(read_checkpoint(tmp_path / "a.pt").weights, state, rtol=0, atol=0)


def test_the_oldest_format_is_read_only_where_that_runs_nothing(tmp_path):
    model, path = tuned(), tmp_path / "old.pth"
    stored = {"model": model.state_dict(), "args": argparse.Namespace(model=NAME)}
    torch.save(stored, path, _use_new_zipfile_serialization=False)
    assert_largest_is(model, start(path))
    stored["callback"] = Trap(tmp_path / "opened")
    torch.save(stored, path, _use_new_zipfile_serialization=False)
    with pytest.raises(S4Error, match="save it again"):
        Pretrained(path)
    assert not (tmp_path / "opened").exists()


def test_a_checkpoint_of_timms_script_whose_blocks_were_cut(tmp_path):
    model = tuned()
    model.blocks = model.blocks[2::3]
    stored = {"state_dict": model.state_dict(), "args": argparse.Namespace(model=NAME)}
    torch.save(stored, tmp_path / "best.pth.tar")
    assert_largest_is(model, start(tmp_path / "best.pth.tar"))


@pytest.mark.parametrize("form", ["subclass", "prefix", "shards", "pickle", "checkpoint"])
def test_a_folder_of_transformers_keeps_its_head(tmp_path, form):
    model = transformers_model()
    model.save_pretrained(tmp_path, max_shard_size="20KB" if form == "shards" else "1GB")
    weights, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": ["Own"]}))
    if form == "prefix":
        save_file(prefixed("module.", model), weights)
    elif form == "pickle":
        torch.save(load_file(weights), tmp_path / "pytorch_model.bin")
        weights.unlink()
    elif form == "checkpoint":
        torch.save({"state_dict": prefixed("model.", model)}, tmp_path / "epoch=3.ckpt")
        weights.unlink()
    supernet = start(tmp_path)
    assert_largest_is(model, supernet)
    assert supernet.class_names == tuple(CLASSES)


@pytest.mark.parametrize("options", [{"lora_alpha": 5}, {"use_rslora": True, "bias": "all"}])
def test_a_folder_of_peft_is_merged_into_its_base(tmp_path, options):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    transformers_model().save_pretrained(tmp_path / "base")
    base = transformers.ViTForImageClassification.from_pretrained(tmp_path / "base")
    base.classifier = torch.nn.Linear(32, 3)
    layers = ".*(query|q_proj|fc2|projection)"
    config = peft.LoraConfig(r=2, target_modules=layers, modules_to_save=["classifier"], **options)
    model = peft.get_peft_model(base, config).eval()
    randomise(torch.nn.ParameterList(p for p in model.parameters() if p.requires_grad))
    model.save_pretrained(tmp_path / "adapter")
    supernet = start(tmp_path / "adapter")
    assert_largest_is(model, supernet)
    assert supernet.class_names is None

    with pytest.raises(S4Error, match="not the scale of its LoRA"):
        Pretrained(model.state_dict(), tmp_path / "base")
    config.use_dora = True
    config.save_pretrained(tmp_path / "adapter")
    with pytest.raises(S4Error, match="use_dora=True, and only plain LoRA"):
        Pretrained(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("backbone", "name", "options"),
    [
        ("Dinov2Model", "Dinov2ForImageClassification", {}),
        ("SwinModel", "SwinForImageClassification", HF_SWIN),
        ("CLIPForImageClassification", "CLIPForImageClassification", {}),
    ],
)
def test_an_adapter_brings_its_classifier_to_other_models(tmp_path, backbone, name, options):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    transformers_model(backbone, **options).save_pretrained(tmp_path / "base")
    base = getattr(transformers, name).from_pretrained(tmp_path / "base")
    layers = ["query", "q_proj", "fc2", "reduction"]
    config = peft.LoraConfig(r=2, target_modules=layers, modules_to_save=["classifier"])
    model = peft.get_peft_model(base, config).eval()
    randomise(torch.nn.ParameterList(p for p in model.parameters() if p.requires_grad))
    model.save_pretrained(tmp_path / "adapter")
    for source in (model, tmp_path / "adapter"):
        assert_largest_is(model, start(source))


def without(name):
    return {key: value for key, value in tuned().state_dict().items() if key != name}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: without("blocks.3.mlp.fc1.bias"), r"no weights for blocks\.3\.mlp\.fc1\.bias"),
        (lambda: tuned(global_pool="avg").state_dict(), "fc_norm.bias, which its architecture"),
        (lambda: tuned(embed_dim=32).state_dict(), "32 wide, and its architecture 64"),
        (lambda: tuned(img_size=(32, 48)).state_dict(), "7 positions.* not square"),
        (lambda: prefixed("ema.", tuned()) | prefixed("net.", tuned()), "'ema.' and 'net.'"),
        (lambda: prefixed("a.", tuned()) | {"b.weight": torch.ones(2, 3)}, "parameter b.weight"),
        (lambda: prefixed("a.", tuned()) | {"mean": torch.ones(3)}, "the parameter mean"),
        (lambda: {"fc.weight": torch.ones(2, 3)}, "lacks a patch embedding"),
        (tuned, "whole pickled model"),
    ],
)
def test_a_checkpoint_that_is_not_its_architecture_is_refused(tmp_path, state, message):
    torch.save(state(), tmp_path / "model.pt")
    with pytest.raises(S4Error, match=message):
        Pretrained(tmp_path / "model.pt", NAME)


@pytest.mark.parametrize(
    "text",
    ['{"architecture": null}', '{"architecture": "test_vit",}', "[]", '{"architecture": "x"}'],
)
def test_a_wrong_config_is_named(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(S4Error, match=r"config\.json|cannot load x"):
        Pretrained(tmp_path)


def test_a_head_that_may_read_the_pooler_is_refused(tmp_path):
    model = transformers_model("ViTModel")
    model.config.save_pretrained(tmp_path)
    state = prefixed("vit.", model) | prefixed("classifier.", torch.nn.Linear(32, 3))
    with pytest.raises(S4Error, match="does not say whether the head reads it"):
        Pretrained(state, tmp_path)
